// The functors of routing and dispatch, which touch a few numbers for each token. `for_each` runs them.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "typeshard/moe/arguments.hpp"
#include "typeshard/ops/top_k.hpp"
#include "typeshard/runtime/ragged.hpp"

namespace typeshard::detail::routing {

// Scores [tokens, experts] as the selection sees them. `bias` may be null.
template <std::floating_point T>
struct Biased {
  const T* scores;
  const T* bias;
  Index experts;

  TYPESHARD_HOST_DEVICE Candidate<T> at(Index token, Index expert) const {
    const T score = scores[token * experts + expert];
    return Candidate<T>{bias != nullptr ? score + bias[expert] : score, expert};
  }
};

// For each token and group: its best score, or the sum of its best two.
template <std::floating_point T>
struct ScoreGroups {
  Biased<T> scores;
  Index groups;
  bool adds_second;
  T* out;

  TYPESHARD_HOST_DEVICE void operator()(Index item) const {
    const Index token = item / groups;
    const Index size = scores.experts / groups;
    const Index first = item % groups * size;
    T best = scores.at(token, first).value;
    T second = lowest<T>;
    for (Index e = first + 1; e < first + size; ++e) {
      const T value = scores.at(token, e).value;
      const T lower = value < best ? value : best;
      second = lower > second ? lower : second;
      best = value > best ? value : best;
    }
    out[item] = adds_second && size > 1 ? best + second : best;
  }
};

// For each token: its best `choices` experts, best first, from its best `kept` groups.
template <std::floating_point T>
struct Choose {
  Biased<T> scores;
  Index groups, kept, choices;
  const T* group_scores;
  Index* out;

  TYPESHARD_HOST_DEVICE bool keeps(Index token, Index group) const {
    if (kept == groups) return true;
    const T* row = group_scores + token * groups;
    Index better = 0;
    for (Index g = 0; g < groups; ++g) better += Candidate<T>{row[g], g}.beats(Candidate<T>{row[group], group}) ? 1 : 0;
    return better < kept;
  }

  TYPESHARD_HOST_DEVICE void operator()(Index token) const {
    Index* best = out + token * choices;
    const Index size = scores.experts / groups;
    Index found = 0;
    Candidate<T> last{0, -1};
    for (Index group = 0; group < groups; ++group) {
      if (!keeps(token, group)) continue;
      for (Index e = group * size; e < (group + 1) * size; ++e) {
        const Candidate<T> next = scores.at(token, e);
        if (found == choices && !next.beats(last)) continue;
        Index i = found < choices ? found++ : choices - 1;
        for (; i > 0 && next.beats(scores.at(token, best[i - 1])); --i) best[i] = best[i - 1];
        best[i] = e;
        last = scores.at(token, best[found - 1]);
      }
    }
  }
};

// The unbiased scores of the chosen experts, and what turns them into weights.
template <std::floating_point T>
struct Chosen {
  const T* scores;
  const Index* ids;
  Index experts, choices;
  bool normalizes;
  T scale;

  TYPESHARD_HOST_DEVICE Index place(Index token, Index j) const { return token * experts + ids[token * choices + j]; }

  TYPESHARD_HOST_DEVICE T divisor(Index token) const {
    if (!normalizes) return 1;
    T sum = 0;
    for (Index j = 0; j < choices; ++j) sum += scores[place(token, j)];
    return sum + static_cast<T>(1e-20);
  }
};

// For each token.
template <std::floating_point T>
struct Weigh {
  Chosen<T> chosen;
  T* out;

  TYPESHARD_HOST_DEVICE void operator()(Index token) const {
    const T divisor = chosen.divisor(token);
    for (Index j = 0; j < chosen.choices; ++j) {
      out[token * chosen.choices + j] = chosen.scores[chosen.place(token, j)] / divisor * chosen.scale;
    }
  }
};

// For each token. `out` holds zeros.
template <std::floating_point T>
struct WeighGradient {
  Chosen<T> chosen;
  const T* g;
  T* out;

  TYPESHARD_HOST_DEVICE void operator()(Index token) const {
    const T* row = g + token * chosen.choices;
    const T divisor = chosen.divisor(token);
    T mean = 0;
    for (Index j = 0; chosen.normalizes && j < chosen.choices; ++j) {
      mean += row[j] * (chosen.scores[chosen.place(token, j)] / divisor);
    }
    for (Index j = 0; j < chosen.choices; ++j) out[chosen.place(token, j)] = (row[j] - mean) / divisor * chosen.scale;
  }
};

// For each token: `factor` times the mean of the experts' loads, weighted by its scores; or, given the gradient `g` of
// that, the gradient of the scores.
template <std::floating_point T>
struct ExpectedLoad {
  const T* scores;
  const Index* load;
  Index experts;
  T factor;
  const T* g;
  T* out;

  TYPESHARD_HOST_DEVICE void operator()(Index token) const {
    const T* row = scores + token * experts;
    T sum = static_cast<T>(1e-20);
    T weighted = 0;
    for (Index e = 0; e < experts; ++e) {
      sum += row[e];
      weighted += row[e] * static_cast<T>(load[e]);
    }
    const T mean = weighted / sum;
    if (g == nullptr) out[token] = factor * mean;
    for (Index e = 0; g != nullptr && e < experts; ++e) {
      out[token * experts + e] = g[token] * factor * (static_cast<T>(load[e]) - mean) / sum;
    }
  }
};

// For each expert: moves its bias by `rate` against the way in which its load differs from the mean.
template <std::floating_point T>
struct NudgeBias {
  const Index* load;
  Index experts;
  T rate;
  T* bias;

  TYPESHARD_HOST_DEVICE void operator()(Index expert) const {
    Index surplus = 0;
    for (Index e = 0; e < experts; ++e) surplus += load[expert] - load[e];
    if (surplus != 0) bias[expert] += surplus > 0 ? -rate : rate;
  }
};

// What travels beside a token, once for each expert that it has chosen. It has the size of two weights.
template <std::floating_point T>
struct Choice {
  using Id = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;

  T weight;
  // -1 if there is no such expert.
  Id expert;
};

// For each choice. `weights` may be null.
template <std::floating_point T>
struct PackChoices {
  const Index* ids;
  const T* weights;
  Index experts;
  Choice<T>* out;

  TYPESHARD_HOST_DEVICE void operator()(Index i) const {
    const Index id = ids[i] >= 0 && ids[i] < experts ? ids[i] : -1;
    out[i] = Choice<T>{weights != nullptr ? weights[i] : 0, static_cast<typename Choice<T>::Id>(id)};
  }
};

// For each choice of the rows that are sent.
template <std::floating_point T>
struct GatherChoices {
  const Choice<T>* choices;
  const Slot* rows;
  Index width;
  Choice<T>* out;

  TYPESHARD_HOST_DEVICE void operator()(Index i) const { out[i] = choices[rows[i / width] * width + i % width]; }
};

// For each row of the experts.
template <std::floating_point T>
struct GatherWeights {
  const Choice<T>* choices;
  const Slot* slots;
  T* out;

  TYPESHARD_HOST_DEVICE void operator()(Index i) const { out[i] = choices[slots[i]].weight; }
};

// For each choice: a bin for each of experts [first, first + listed), then one for the experts that do not exist.
template <std::floating_point T>
struct ExpertKeys {
  const Choice<T>* choices;
  Index first, listed;
  Slot* out;

  TYPESHARD_HOST_DEVICE void operator()(Index i) const {
    const Index expert = choices[i].expert;
    const Index bin = expert >= first && expert < first + listed ? expert - first : listed + 1;
    out[i] = static_cast<Slot>(expert < 0 ? listed : bin);
  }
};

// For each choice and part of its expert: the member that holds that, unless an earlier choice takes the token there.
template <std::floating_point T>
struct MemberKeys {
  const Choice<T>* choices;
  // [experts, parts]; `members` where none does.
  const Slot* owners;
  Index width, parts, members;
  Slot* out;

  TYPESHARD_HOST_DEVICE Index owner(Index choice, Index part) const {
    const Index expert = choices[choice].expert;
    return expert < 0 ? members : owners[expert * parts + part];
  }

  TYPESHARD_HOST_DEVICE void operator()(Index i) const {
    const Index choice = i / parts;
    const Index part = i % parts;
    const Index member = owner(choice, part);
    bool is_first = true;
    for (Index earlier = choice - choice % width; earlier < choice; ++earlier) {
      is_first = is_first && owner(earlier, part) != member;
    }
    out[i] = static_cast<Slot>(is_first ? member : members);
  }
};

// Reduces the counts of all ranks to what this one needs. Each of `sources` rows of `table` has the tokens that go to
// each of `members`, then the choices of each listed expert, and last those of experts that do not exist. Items are
// the members, our `held` experts, which start at `first` in the list, and that last column.
struct Tally {
  const Slot* table;
  Index sources, width, members, self, first, held;
  RaggedLane* lanes;
  Index* totals;

  TYPESHARD_HOST_DEVICE Index at(Index source, Index column) const { return table[source * width + column]; }

  TYPESHARD_HOST_DEVICE void operator()(Index i) const {
    if (i >= members) {
      Index total = 0;
      for (Index s = 0; s < sources; ++s) total += at(s, i - members < held ? i + first : width - 1);
      totals[i - members] = total;
      return;
    }
    RaggedLane lane{at(self, i), at(i, self), 0, 0, 0, 0};
    for (Index m = 0; m < members; ++m) {
      lane.first_out += m < self ? at(i, m) : 0;
      lane.first_back += m < self ? at(m, i) : 0;
      lane.longest = max(lane.longest, at(i, m));
      lane.digest = (lane.digest ^ lane.digest >> 29U) * 0x9e3779b97f4a7c15U + static_cast<std::uint64_t>(at(i, m));
    }
    lanes[i] = lane;
  }
};

}  // namespace typeshard::detail::routing

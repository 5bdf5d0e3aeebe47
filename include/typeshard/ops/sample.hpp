// Draws tokens from logits that may be split. Each rank names the candidates in its piece, and all then choose alike.
//
// The choice is the largest of logit / temperature + Gumbel noise, which has the softmax's distribution. The noise
// depends only on the key and the token, so that no sum over the vocabulary, in any order, decides it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "typeshard/core/random.hpp"
#include "typeshard/ops/top_k_cpu.hpp"
#include "typeshard/runtime/data.hpp"

namespace typeshard {

/// The steps apply in this order, with the meanings that transformers gives them.
struct SamplingOptions {
  /// Divides the positive logits of earlier tokens, and multiplies their negative ones.
  double repetition_penalty = 1;
  /// 0 takes the likeliest token.
  double temperature = 0;
  /// Keeps only so many of the likeliest, and those that tie with the last of them; 0 keeps all.
  Index top_k = 0;
  /// Keeps only the likeliest whose probabilities first add up to this.
  double top_p = 1;
};

namespace detail {

using Token = Candidate<double>;
using Histories = std::span<const std::vector<Index>>;

inline void require_options(const SamplingOptions& o, const DeviceMesh& mesh, const CallSite& site) {
  require_scale(o.temperature, "a temperature", mesh, site);
  require_scale(static_cast<double>(o.top_k), "top_k", mesh, site);
  require_fraction(o.top_p, "top_p", mesh, site);
  if (o.repetition_penalty > 0 && __builtin_isfinite(o.repetition_penalty + o.temperature)) return;
  fail_on(mesh.rank().index(), site,
          "typeshard: a repetition penalty is more than 0, and it and the temperature are finite",
          join({"given ", std::to_string(o.repetition_penalty), " and ", std::to_string(o.temperature)}));
}

// One row's draw.
class Draw {
 public:
  Draw(const SamplingOptions& options, Key key, Index vocabulary)
      : options_(options), key_(key), vocabulary_(vocabulary) {}

  // How many of a piece's tokens could still be chosen, once it has been looked at alone, unless some tie.
  static Index candidates(const SamplingOptions& o, Index piece) {
    if (o.temperature > 0 && o.top_k > 0) return min(o.top_k, piece);
    return o.temperature > 0 && o.top_p < 1 ? piece : 1;
  }

  // Leaves `count`, and fills up with tokens of index -1, which lose to all others. If tokens that tie with the last
  // are left out, their number times the vocabulary's size is added to its index, so that the message is no longer.
  void shortlist(std::vector<Token>& tokens, Index count) const {
    if (!limits() && !tokens.empty()) {
      tokens = {winner(tokens)};
    } else if (count < std::ssize(tokens)) {
      keep_best(tokens, count);
      tokens[to_size(count - 1)].index += (std::ssize(tokens) - count) * vocabulary_;
    }
    tokens.resize(to_size(count), Token{0, -1});
  }

  // Applies top_k to all pieces' shortlists. Returns by how many those are too short to hold every tie that it keeps.
  Index merge(std::vector<Token>& tokens) const {
    std::erase_if(tokens, [](const Token& token) { return token.index < 0; });
    if (limits() && options_.top_k > 0) keep_best(tokens, options_.top_k);
    Index missing = 0;
    for (const Token& token : tokens) missing = max(missing, token.index / vocabulary_);
    return missing;
  }

  Index choose(std::vector<Token>& tokens) const {
    if (limits() && options_.top_p < 1) keep_nucleus(tokens);
    return winner(tokens).index;
  }

 private:
  static constexpr auto beats = [](const Token& a, const Token& b) { return a.beats(b); };

  // Ties with the last stay, unless they are masked with -infinity, and so cannot be drawn.
  static void keep_best(std::vector<Token>& tokens, Index count) {
    if (count >= std::ssize(tokens)) return;
    const auto rest = tokens.begin() + count;
    std::partial_sort(tokens.begin(), rest, tokens.end(), beats);
    const double least = rest[-1].value;
    const auto loses = [&](const Token& token) { return token.value != least || !__builtin_isfinite(least); };
    tokens.erase(std::remove_if(rest, tokens.end(), loses), tokens.end());
  }

  static Token best_of(const std::vector<Token>& tokens) { return *std::ranges::min_element(tokens, beats); }

  bool limits() const { return options_.temperature > 0 && (options_.top_k > 0 || options_.top_p < 1); }

  double scaled(const Token& token, const Token& best) const {
    return (token.value - best.value) / options_.temperature;
  }

  // The sums run in an order that does not depend on the pieces: that of the tokens, or best first.
  void keep_nucleus(std::vector<Token>& tokens) const {
    const Token best = best_of(tokens);
    if (!__builtin_isfinite(best.value)) return;
    if (options_.top_k > 0) std::partial_sort(tokens.begin(), tokens.end(), tokens.end(), beats);
    double total = 0;
    for (const Token& token : tokens) total += __builtin_exp(scaled(token, best));
    // Tokens under this cannot add up to what is left out, so they need no sorting.
    const double floor = __builtin_log((1 - options_.top_p) * total / static_cast<double>(tokens.size()));
    std::erase_if(tokens, [&](const Token& token) { return scaled(token, best) < floor && token.index != best.index; });
    std::partial_sort(tokens.begin(), tokens.end(), tokens.end(), beats);
    std::size_t kept = 1;
    for (double sum = 1; kept < tokens.size() && sum < options_.top_p * total; ++kept) {
      sum += __builtin_exp(scaled(tokens[kept], best));
    }
    tokens.resize(kept);
  }

  // Lies between -3.7 and 36.8.
  double noise(Index token) const {
    const RandomWords words = random_words(key_.seed(), Stream::sample, token);
    const std::uint64_t bits = (std::uint64_t{words.word[0]} << 20U) | (words.word[1] >> 12U);
    return -__builtin_log(-__builtin_log((static_cast<double>(bits) + 0.5) * 0x1p-52));
  }

  Token winner(const std::vector<Token>& tokens) const {
    const Token best = best_of(tokens);
    if (options_.temperature == 0 || !__builtin_isfinite(best.value)) return best;
    Token chosen = best;
    double highest_score = noise(best.index);
    for (const Token& token : tokens) {
      if (scaled(token, best) + 37 < highest_score) continue;
      const double score = scaled(token, best) + noise(token.index);
      if (score <= highest_score) continue;
      chosen = token;
      highest_score = score;
    }
    return chosen;
  }

  SamplingOptions options_;
  Key key_;
  Index vocabulary_;
};

// The global number of a piece's row.
inline Index global_row(const TensorImpl& x, Index row) {
  Index global = 0;
  Index stride = 1;
  for (int d = x.box.dims - 2; d >= 0; stride *= x.layout.extent[d--]) {
    global += (x.box.offset[d] + row % x.box.extent[d]) * stride;
    row /= x.box.extent[d];
  }
  return global;
}

// `piece` has x's elements, in host memory. Each rank sends `ties` more candidates than the options ask for.
inline std::vector<Index> sample_on_host(const TensorImpl& x, const std::vector<double>& piece,
                                         const SamplingOptions& options, Key key, Histories earlier,
                                         const CallSite& site, Index ties = 0) {
  const int last = x.layout.dims - 1;
  const Index length = x.box.extent[last];
  const Index first = x.box.offset[last];
  const Index vocabulary = x.layout.extent[last];
  const Index count = Draw::candidates(options, largest_box(x.layout).extent[last]) + ties;
  std::vector<Token> own;
  std::vector<Token> tokens;
  for (Index row = 0; row < product(x.box.extent, 0, last); ++row) {
    const Index global = global_row(x, row);
    const double* logits = piece.data() + row * length;
    tokens.resize(to_size(length));
    for (Index i = 0; i < length; ++i) tokens[to_size(i)] = {logits[i], first + i};
    for (const Index id : earlier.empty() ? std::span<const Index>() : earlier[to_size(global)]) {
      if (id < first || id >= first + length) continue;
      const double logit = logits[id - first];
      tokens[to_size(id - first)].value =
          logit < 0 ? logit * options.repetition_penalty : logit / options.repetition_penalty;
    }
    Draw(options, key.fold(global), vocabulary).shortlist(tokens, count);
    own.insert(own.end(), tokens.begin(), tokens.end());
  }

  // The candidates take the place of each rank's logits, as two words each.
  const Mask axes = axes_splitting(x.layout, bit(last));
  const Index each_row = group_size(x.layout, axes) * count;
  Layout layout = x.layout;
  layout.dtype = DType::i64;
  layout.extent[last] = 2 * each_row;
  if (layout.splits != nullptr) layout.splits = layout.splits->without(axes);
  const Array sent = allocate(x.mesh, layout, site);
  x.rank().queue().upload(dense_copy(sent->box.count), 8, reinterpret_cast<const std::byte*>(own.data()), sent->data);
  std::vector<Index> chosen(to_size(product(layout.extent, 0, last)));
  std::vector<Token> all(chosen.size() * to_size(each_row));
  gather_whole(sent, all.data(), nullptr, site);
  Index missing = 0;
  for (Index row = 0; row < std::ssize(chosen); ++row) {
    tokens.assign(all.begin() + row * each_row, all.begin() + (row + 1) * each_row);
    const Draw draw(options, key.fold(row), vocabulary);
    missing = max(missing, draw.merge(tokens));
    if (missing == 0) chosen[to_size(row)] = draw.choose(tokens);
  }
  // Every rank has all the shortlists, so all agree on a second round, which is the last.
  return missing == 0 ? chosen : sample_on_host(x, piece, options, key, earlier, site, ties + missing);
}

template <Device D, Floating T>
[[gnu::noinline]] std::vector<Index> sample(const Array& logits, const SamplingOptions& options, Key key,
                                            Histories earlier, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope = scope_of(logits, site);
  const DeviceMesh& mesh = enter({&logits}, site);
  require(op::argmax<-1>::rule(logits->layout).status, mesh, site);
  require_options(options, mesh, site);
  check_arguments(mesh,
                  {key.seed(), argument_bits(options.repetition_penalty), argument_bits(options.temperature),
                   argument_bits(options.top_k), argument_bits(options.top_p)},
                  site);
  const Index rows = product(logits->layout.extent, 0, logits->layout.dims - 1);
  if (std::ssize(earlier) != rows && (!earlier.empty() || options.repetition_penalty != 1)) {
    fail_on(mesh.rank().index(), site, "typeshard: a repetition penalty needs the earlier tokens of each row",
            join({"rows ", rows, ", given ", static_cast<Index>(earlier.size())}));
  }
  for (Index row = 0; row < rows && options.repetition_penalty != 1; ++row) {
    const std::span<const Index> ids = earlier[to_size(row)];
    check_arguments(mesh, {hash_bytes(ids.data(), static_cast<Index>(ids.size_bytes()))}, site);
  }
  if (options.temperature == 0 && options.repetition_penalty == 1) {
    const Unrecorded unrecorded(mesh.rank());
    std::vector<Index> chosen(to_size(rows));
    gather_whole(run_on_arrays<D, Index, T>(op::argmax<-1>{}, site, logits), chosen.data(), nullptr, site);
    return chosen;
  }
  std::vector<T> stored(to_size(logits->box.count));
  mesh.rank().queue().download(logits->data, reinterpret_cast<std::byte*>(stored.data()), logits->bytes());
  return sample_on_host(*logits, std::vector<double>(stored.begin(), stored.end()), options, key, earlier, site);
}

}  // namespace detail

namespace op {

/// Logits.
struct sample {
  static constexpr InferResult rule(const Layout& logits) {
    return is_floating(logits.dtype) ? argmax<-1>::rule(logits) : InferResult(rules::refuse_integer(logits.dtype));
  }
};

}  // namespace op

/// One token for each row of logits [rows..., vocabulary], on the host of every rank; the likeliest by default. Equal
/// logits and keys give equal tokens on any mesh, so fold the key for each step. `earlier` has each row's tokens so
/// far, for a repetition penalty. Refuses Partial. Along a split vocabulary, one collective of one candidate a row, or
/// of `top_k`, and a second if a piece has more ties with the k-th; only `top_p` without `top_k` gathers the logits.
template <detail::AnyTensor Logits>
auto sample(const Logits& logits, const SamplingOptions& options = {}, Key key = Key{0},
            std::span<const std::vector<Index>> earlier = {}, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::sample, Logits>;
  if constexpr (Inferred::ok) {
    return detail::sample<typename Logits::device_type, typename Logits::element_type>(array_of(logits), options, key,
                                                                                       earlier, {"sample", where});
  } else {
    detail::Reason<Inferred>::raise();
    return std::vector<Index>();
  }
}

}  // namespace typeshard

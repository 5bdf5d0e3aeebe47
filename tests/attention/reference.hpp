// Attention and its gradient as one device would compute them, from the whole matrix of scores.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "support/expect.hpp"
#include "typeshard/transformer.hpp"

namespace reference {

struct AttentionCase {
  Index batch, tokens, heads, group, head_dim, value_dim;
  double scale = 0;
  bool causal = true;
};

inline Indices counting(Index count) {
  Indices list;
  for (Index i = 0; i < count; ++i) list.push_back(i);
  return list;
}

inline Dense listed(const Indices& list) { return {{length_of(list)}, Values(list.begin(), list.end())}; }

// Whatever is given takes the place of the plain mask, or changes the scores. Tokens are indices into q and k.
struct ScoreTerms {
  std::function<bool(Index sequence, Index query, Index key)> is_visible{};
  double softcap = 0;
  // [batch, queries, heads, group, keys], [heads, group], and the first again for dropout's factors.
  Dense bias{}, sinks{}, kept{};
};

// Inputs that are exact in every type, the result, and the gradients for a gradient `dy` of it.
class Attention {
 public:
  Attention(const AttentionCase& c, const Indices& positions)
      : Attention(c, positions,
                  map(sample({c.batch, c.tokens, c.heads, c.group, c.head_dim}, 1), [](double x) { return x / 4; }),
                  sample({c.batch, c.tokens, c.heads, c.head_dim}, 2),
                  sample({c.batch, c.tokens, c.heads, c.value_dim}, 3)) {}

  Attention(const AttentionCase& c, const Indices& positions, Dense queries, Dense all_keys, Dense values,
            ScoreTerms terms = {})
      : q(std::move(queries)),
        k(std::move(all_keys)),
        v(std::move(values)),
        dy(sample({c.batch, c.tokens, c.heads, c.group, c.value_dim}, 4)),
        y(zeros_like(dy)),
        dq(zeros_like(q)),
        dk(zeros_like(k)),
        dv(zeros_like(v)),
        d_bias(zeros_like(terms.bias)),
        d_sinks(zeros_like(terms.sinks)),
        c_(c),
        terms_(std::move(terms)) {
    const Index count = k.shape[1];
    for (Index query = 0; query < c.batch * c.tokens * c.heads * c.group; ++query) {
      const Index head = query / c.group % c.heads;
      const Index token = query / c.group / c.heads % c.tokens;
      const Index sequence = query / c.group / c.heads / c.tokens;
      const auto is_after = [&](Index other) {
        return count == c.tokens ? item(positions, other) > item(positions, token) : other > token + count - c.tokens;
      };
      Indices keys;
      for (Index other = 0; other < count; ++other) {
        if (terms_.is_visible ? !terms_.is_visible(sequence, token, other) : c.causal && is_after(other)) continue;
        keys.push_back((sequence * count + other) * c.heads + head);
      }
      if (!keys.empty()) attend(query, keys);
    }
  }

  Dense q, k, v, dy, y, dq, dk, dv, d_bias, d_sinks;

 private:
  static Dense zeros_like(const Dense& x) { return {x.shape, Values(x.values.size())}; }

  static double dot(const Dense& a, Index row_a, const Dense& b, Index row_b) {
    const Index length = a.shape.back();
    const double* x = a.values.data() + row_a * length;
    const double* other = b.values.data() + row_b * length;
    double sum = 0;
    for (Index i = 0; i < length; ++i) sum += x[i] * other[i];
    return sum;
  }

  static void add(Dense& to, Index to_row, double factor, const Dense& from, Index from_row) {
    const Index length = to.shape.back();
    double* sum = to.values.data() + to_row * length;
    const double* term = from.values.data() + from_row * length;
    for (Index i = 0; i < length; ++i) sum[i] += factor * term[i];
  }

  void attend(Index query, const Indices& keys) {
    const double scale = c_.scale != 0 ? c_.scale : 1 / std::sqrt(double(std::max<Index>(c_.head_dim, 1)));
    const auto term = [&](const Dense& x, Index key, double absent) {
      return x.values.empty() ? absent : x[query * k.shape[1] + key / c_.heads % k.shape[1]];
    };
    const auto bent = [&](Index key) { return std::tanh(dot(q, query, k, key) * scale / terms_.softcap); };
    Values weights;
    for (const Index key : keys) {
      const double score = terms_.softcap != 0 ? terms_.softcap * bent(key) : dot(q, query, k, key) * scale;
      weights.push_back(score + term(terms_.bias, key, 0));
    }
    const Index head = query % (c_.heads * c_.group);
    const double peak = *std::max_element(weights.begin(), weights.end());
    const double sink = terms_.sinks.values.empty() ? 0 : std::exp(terms_.sinks[head] - peak);
    double total = sink;
    for (double& weight : weights) total += weight = std::exp(weight - peak);
    const auto rise = [&](Index key) { return dot(dy, query, v, key) * term(terms_.kept, key, 1); };
    double mean_slope = 0;
    for (Index i = 0; i < length_of(keys); ++i) mean_slope += item(weights, i) / total * rise(item(keys, i));
    if (sink != 0) item(d_sinks.values, head) -= sink / total * mean_slope;
    for (Index i = 0; i < length_of(keys); ++i) {
      const Index key = item(keys, i);
      const double probability = item(weights, i) / total;
      double slope = probability * (rise(key) - mean_slope);
      if (!d_bias.values.empty()) item(d_bias.values, query * k.shape[1] + key / c_.heads % k.shape[1]) = slope;
      slope *= scale * (terms_.softcap != 0 ? 1 - bent(key) * bent(key) : 1);
      add(y, query, probability * term(terms_.kept, key, 1), v, key);
      add(dv, key, probability * term(terms_.kept, key, 1), dy, query);
      add(dq, query, slope, k, key);
      add(dk, key, slope, q, query);
    }
  }

  AttentionCase c_;
  ScoreTerms terms_;
};

}  // namespace reference

namespace support {

using S3 = typeshard::Shard<3>;
using Four = typeshard::Shape<dyn, dyn, dyn, dyn>;
using Five = typeshard::Shape<dyn, dyn, dyn, dyn, dyn>;

template <class Dp, class Cp, class Tp, class T = float>
using Queries = typeshard::Tensor<T, Five, Cube, Dp, Cp, Tp>;
template <class Dp, class Cp, class Tp, class T = float>
using Keys = typeshard::Tensor<T, Four, Cube, Dp, Cp, Tp>;
template <class Cp, class T = Index>
using Places = typeshard::Tensor<T, typeshard::Shape<dyn>, Cube, R, Cp, R>;

}  // namespace support

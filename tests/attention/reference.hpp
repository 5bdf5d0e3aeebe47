// Attention and its gradient as one device would compute them, from the whole matrix of scores.
#pragma once

#include <algorithm>
#include <cmath>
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

// Inputs that are exact in every type, the result, and the gradients for a gradient `dy` of it.
class Attention {
 public:
  Attention(const AttentionCase& c, const Indices& positions)
      : Attention(c, positions,
                  map(sample({c.batch, c.tokens, c.heads, c.group, c.head_dim}, 1), [](double x) { return x / 4; }),
                  sample({c.batch, c.tokens, c.heads, c.head_dim}, 2),
                  sample({c.batch, c.tokens, c.heads, c.value_dim}, 3)) {}

  Attention(const AttentionCase& c, const Indices& positions, Dense queries, Dense all_keys, Dense values)
      : q(std::move(queries)),
        k(std::move(all_keys)),
        v(std::move(values)),
        dy(sample({c.batch, c.tokens, c.heads, c.group, c.value_dim}, 4)),
        y(zeros_like(dy)),
        dq(zeros_like(q)),
        dk(zeros_like(k)),
        dv(zeros_like(v)),
        c_(c) {
    for (Index query = 0; query < c.batch * c.tokens * c.heads * c.group; ++query) {
      const Index head = query / c.group % c.heads;
      const Index token = query / c.group / c.heads % c.tokens;
      const Index sequence = query / c.group / c.heads / c.tokens;
      Indices keys;
      for (Index other = 0; other < c.tokens; ++other) {
        if (c.causal && item(positions, other) > item(positions, token)) continue;
        keys.push_back((sequence * c.tokens + other) * c.heads + head);
      }
      attend(query, keys);
    }
  }

  Dense q, k, v, dy, y, dq, dk, dv;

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
    Values weights;
    for (const Index key : keys) weights.push_back(dot(q, query, k, key) * scale);
    const double peak = *std::max_element(weights.begin(), weights.end());
    double total = 0;
    for (double& weight : weights) total += weight = std::exp(weight - peak);
    double mean_slope = 0;
    for (Index i = 0; i < length_of(keys); ++i) {
      mean_slope += item(weights, i) / total * dot(dy, query, v, item(keys, i));
    }
    for (Index i = 0; i < length_of(keys); ++i) {
      const Index key = item(keys, i);
      const double probability = item(weights, i) / total;
      const double slope = probability * (dot(dy, query, v, key) - mean_slope) * scale;
      add(y, query, probability, v, key);
      add(dv, key, probability, dy, query);
      add(dq, query, slope, k, key);
      add(dk, key, slope, q, query);
    }
  }

  AttentionCase c_;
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

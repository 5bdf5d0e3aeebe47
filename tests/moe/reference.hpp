// Experts and routers on one device, in plain loops over doubles, sharing no code with the library.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/gradients.hpp"
#include "typeshard/experts.hpp"

namespace moe {

using namespace support;
using typeshard::RouterOptions;

// Adds `scale` times expert e's output for token t to y. gate_up is [experts, 2, F, H], and down [experts, H, F].
inline void add_expert(Dense& y, const Dense& x, Index t, const Dense& gate_up, const Dense& down, Index e,
                       double scale) {
  const Index hidden = x.shape.back();
  const Index ffn = down.shape.back();
  for (Index f = 0; f < ffn; ++f) {
    double gate = 0;
    double up = 0;
    for (Index h = 0; h < hidden; ++h) {
      gate += x[t * hidden + h] * gate_up[(2 * e * ffn + f) * hidden + h];
      up += x[t * hidden + h] * gate_up[((2 * e + 1) * ffn + f) * hidden + h];
    }
    const double value = gate / (1 + std::exp(-gate)) * up * scale;
    for (Index h = 0; h < hidden; ++h) item(y.values, t * hidden + h) += value * down[(e * hidden + h) * ffn + f];
  }
}

inline Dense routed(const Dense& x, const Dense& ids, const Dense& weights, const Dense& gate_up, const Dense& down) {
  Dense y{x.shape, Values(x.values.size())};
  for (Index i = 0; i < std::ssize(ids.values); ++i) {
    add_expert(y, x, i / ids.shape.back(), gate_up, down, Index(ids[i]), weights[i]);
  }
  return y;
}

inline Dense shared(const Dense& x, const Dense& gate_up, const Dense& down) {
  Dense y{x.shape, Values(x.values.size())};
  for (Index t = 0; t < x.count(0, x.dims() - 1); ++t) add_expert(y, x, t, gate_up, down, 0, 1);
  return y;
}

// [..., F / B, 2, B, H] as [..., 2, F, H].
inline Dense halves_of(const Dense& interleaved) {
  const Index lead = interleaved.dims() - 4;
  const Indices& shape = interleaved.shape;
  return reference::reshape(reference::transpose(interleaved, lead, lead + 1),
                            reference::joined(reference::part_of(shape, 0, lead),
                                              {2, item(shape, lead) * item(shape, lead + 2), shape.back()}));
}

// The positions of the values, largest first.
inline Indices ranking(const Values& values) {
  Indices order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return item(values, a) > item(values, b); });
  return order;
}

// Makes -infinity of the values outside the best groups.
inline void mask_groups(Values& values, const RouterOptions& o) {
  const Index size = std::ssize(values) / o.groups;
  Values merit;
  for (Index g = 0; g < o.groups; ++g) {
    Values group(values.begin() + g * size, values.begin() + (g + 1) * size);
    std::sort(group.rbegin(), group.rend());
    merit.push_back(group[0] + (o.group_score == typeshard::GroupScore::best_two && size > 1 ? group[1] : 0));
  }
  const Indices order = ranking(merit);
  for (Index place = o.top_groups; place < o.groups; ++place) {
    std::fill_n(values.begin() + item(order, place) * size, size, -reference::infinity);
  }
}

struct Route {
  Dense ids, weights, scores;

  Route(const Dense& x, const Dense& weight, const Dense& bias, const RouterOptions& o)
      : ids{x.shape, {}}, scores(reference::linear(x, weight)) {
    scores = o.scores == typeshard::RouterScores::softmax ? reference::softmax(scores, x.dims() - 1)
                                                          : reference::sigmoid(scores);
    ids.shape.back() = o.top_k;
    weights = ids;
    const Index experts = weight.shape[0];
    for (Index first = 0; first < std::ssize(scores.values); first += experts) {
      Values biased;
      for (Index e = 0; e < experts; ++e) biased.push_back(scores[first + e] + bias[e]);
      mask_groups(biased, o);
      const Indices chosen = reference::part_of(ranking(biased), 0, o.top_k);
      double sum = 0;
      for (const Index e : chosen) sum += scores[first + e];
      for (const Index e : chosen) {
        ids.values.push_back(double(e));
        weights.values.push_back(scores[first + e] / (o.normalize ? sum : 1) * o.scale);
      }
    }
  }

  Dense load() const {
    Dense counts{{scores.shape.back()}, Values(std::size_t(scores.shape.back()))};
    for (const double id : ids.values) item(counts.values, Index(id)) += 1;
    return counts;
  }

  Dense balance_loss() const {
    const Index experts = scores.shape.back();
    const Index tokens = std::ssize(scores.values) / experts;
    const Dense counts = load();
    double loss = 0;
    for (Index t = 0; t < tokens; ++t) {
      const double sum =
          std::accumulate(&scores.values[std::size_t(t * experts)], scores.values.data() + (t + 1) * experts, 0.0);
      for (Index e = 0; e < experts; ++e) {
        loss += counts[e] / double(ids.values.size()) * scores[t * experts + e] / sum / double(tokens);
      }
    }
    return reference::scalar(double(experts) * loss);
  }
};

// Inputs: x, the router's weight, the routed experts' two weights, and the shared expert's.
inline Dense layer(const Denses& in, const Dense& bias, const RouterOptions& options) {
  const Route route(in[0], in[1], bias, options);
  return routed(in[0], route.ids, route.weights, in[2], in[3]) + shared(in[0], in[4], in[5]);
}

}  // namespace moe

// MXFP8 on one device and in double precision, from the format's definition.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "pytorch_blocks.hpp"
#include "support/gradients.hpp"
#include "typeshard/mxfp8.hpp"

namespace mx_reference {

using namespace reference;
using typeshard::BlockScaling;

template <class T>
std::vector<T> from_hex(const std::string& text) {
  std::vector<T> values;
  for (std::size_t at = 0; at < text.size(); at += 2 * sizeof(T)) {
    const auto bits = static_cast<std::uint32_t>(std::stoul(text.substr(at, 2 * sizeof(T)), nullptr, 16));
    if constexpr (sizeof(T) == 1) {
      values.push_back(static_cast<T>(bits));
    } else {
      values.push_back(__builtin_bit_cast(T, bits));
    }
  }
  return values;
}

inline typeshard::Mxfp8Bytes pytorch_bytes(BlockScaling rule) {
  namespace torch = pytorch_blocks;
  const bool is_floor = rule == BlockScaling::floor;
  return {from_hex<std::uint8_t>(is_floor ? torch::floor_values : torch::round_up_values),
          from_hex<std::uint8_t>(is_floor ? torch::floor_scales : torch::round_up_scales)};
}

// What the bytes stand for, by PyTorch's tables.
inline Values pytorch_values(const typeshard::Mxfp8Bytes& bytes) {
  const auto e4m3 = from_hex<float>(pytorch_blocks::e4m3);
  const auto e8m0 = from_hex<float>(pytorch_blocks::e8m0);
  Values values;
  for (const std::uint8_t value : bytes.values) values.push_back(e4m3[value] * e8m0[bytes.scales[values.size() / 32]]);
  return values;
}

// Values that bf16 holds, whose sizes differ from one row and one column to the next, so that it matters which way
// the blocks run.
inline Dense uneven(const Indices& shape, Index stream) {
  Dense x = support::smooth(shape, stream);
  Index position = 0;
  for (double& value : x.values) {
    const auto power = static_cast<int>(scrambled(stream, position / shape.back(), 6) + scrambled(1, position % 7, 4));
    value = static_cast<float>(typeshard::bf16(std::ldexp(value, -power * power / 4)));
    ++position;
  }
  return x;
}

// Each row of a matrix of finite values, quantised in blocks of 32 from its start, and decoded.
inline Dense rounded(Dense x, BlockScaling rule) {
  const Index length = x.shape.back();
  for (Index first = 0, count = 0; first < length_of(x.values); first += count) {
    count = std::min<Index>(32, length - first % length);
    double peak = 0;
    for (Index i = first; i < first + count; ++i) peak = std::max(peak, std::abs(item(x.values, i)));
    if (peak == 0) continue;
    const double power =
        rule == BlockScaling::floor ? std::floor(std::log2(peak)) - 8 : std::ceil(std::log2(peak / 448));
    for (Index i = first; i < first + count; ++i) {
      const double scaled = std::clamp(item(x.values, i) / std::exp2(power), -448.0, 448.0);
      const double step = std::exp2(std::max(std::floor(std::log2(std::abs(scaled))), -6.0) - 3);
      item(x.values, i) = std::nearbyint(scaled / step) * step * std::exp2(power);
    }
  }
  return x;
}

inline Dense flipped(const Dense& x) { return transpose(x, 0, 1); }

// a [m, k] times the transpose of b [n, k].
inline Dense times(const Dense& a, const Dense& b) {
  const Index depth = a.shape[1];
  Dense c{{a.shape[0], b.shape[0]}, {}};
  for (Index i = 0; i < a.shape[0]; ++i) {
    for (Index j = 0; j < b.shape[0]; ++j) {
      double sum = 0;
      for (Index p = 0; p < depth; ++p) sum += item(a.values, i * depth + p) * item(b.values, j * depth + p);
      c.values.push_back(sum);
    }
  }
  return c;
}

// A weight [out, in], and the three products of its layer.
struct Linear {
  Dense w;
  BlockScaling rule;
  bool is_stored = false;

  Dense product(const Dense& a, const Dense& b) const { return times(rounded(a, rule), rounded(b, rule)); }
  Dense forward(const Dense& x) const { return product(x, w); }
  Dense input_gradient(const Dense& dy) const {
    return is_stored ? times(dy, flipped(rounded(w, rule))) : product(dy, flipped(w));
  }
  Dense weight_gradient(const Dense& dy, const Dense& x) const { return product(flipped(dy), flipped(x)); }
};

// FC1 in halves, SwiGLU times `scale` [rows, 1], and FC2, for one group of rows whose result has the gradient `dy`.
struct Mlp {
  Dense y, dx, d_fc1, d_fc2, d_scale;

  Mlp(const Linear& fc1, const Linear& fc2, const Dense& x, const Dense& scale, const Dense& dy) {
    const Index features = fc2.w.shape[1];
    const Dense pairs = fc1.forward(x);
    const Dense gate = slice(pairs, 1, 0, features);
    const Dense up = slice(pairs, 1, features, features);
    const Dense gated = silu(gate) * up * scale;
    y = fc2.forward(gated);
    d_fc2 = fc2.weight_gradient(dy, gated);
    const Dense g = fc2.input_gradient(dy);
    d_scale = sum(g * silu(gate) * up, 1);
    const Dense slope = sigmoid(gate) * (scalar(1) + gate * (scalar(1) - sigmoid(gate)));
    const Dense d_pairs = concat(g * scale * up * slope, g * scale * silu(gate), 1);
    d_fc1 = fc1.weight_gradient(d_pairs, x);
    dx = fc1.input_gradient(d_pairs);
  }
};

}  // namespace mx_reference

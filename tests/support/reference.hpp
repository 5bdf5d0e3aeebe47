// What one device would compute: every operation as plain loops in double, sharing no code with the library.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

namespace reference {

using Index = std::int64_t;
using Indices = std::vector<Index>;
using Values = std::vector<double>;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

template <class List>
auto& item(List& list, Index i) {
  return list.at(static_cast<std::size_t>(i));
}

template <class List>
Index length_of(const List& list) {
  return static_cast<Index>(list.size());
}

inline Index count_of(const Indices& shape) {
  Index count = 1;
  for (const Index extent : shape) count *= extent;
  return count;
}

inline Indices part_of(const Indices& list, Index begin, Index end) {
  return {list.begin() + begin, list.begin() + end};
}

inline Indices joined(Indices head, const Indices& tail) {
  for (const Index next : tail) head.push_back(next);
  return head;
}

struct Dense {
  Indices shape;
  Values values;

  Index dims() const { return length_of(shape); }
  Index count(Index begin, Index end) const { return count_of(part_of(shape, begin, end)); }
  double operator[](Index position) const { return item(values, position); }

  // Lines up at the last index, and stretches extents of 1.
  double at(const Indices& index) const {
    Index position = 0;
    for (Index d = 0; d < dims(); ++d) {
      position = position * item(shape, d) + (item(shape, d) == 1 ? 0 : item(index, length_of(index) - dims() + d));
    }
    return (*this)[position];
  }
};

inline Dense scalar(double value) { return {{}, {value}}; }

inline Dense generate(const Indices& shape, const std::function<double(const Indices&)>& element) {
  Dense result{shape, {}};
  Indices index(shape.size());
  for (Index left = count_of(shape); left > 0; --left) {
    result.values.push_back(element(index));
    for (Index d = result.dims() - 1; d >= 0 && ++item(index, d) == item(shape, d); --d) item(index, d) = 0;
  }
  return result;
}

// The same on every platform, which the standard library's distributions are not.
inline Index scrambled(Index seed, Index position, Index limit) {
  auto word = static_cast<std::uint64_t>(seed) * 0x9e3779b97f4a7c15U + static_cast<std::uint64_t>(position) + 1;
  for (int round = 0; round < 3; ++round) word = (word ^ (word >> 31U)) * 0xbf58476d1ce4e5b9U;
  return static_cast<Index>((word >> 20U) % static_cast<std::uint64_t>(limit));
}

// Whole numbers in [low, high).
inline Dense integers(const Indices& shape, Index seed, Index low, Index high) {
  Index position = 0;
  return generate(shape, [&](const Indices&) { return double(low + scrambled(seed, position++, high - low)); });
}

inline Dense map(Dense x, double (*function)(double)) {
  for (double& value : x.values) value = function(value);
  return x;
}

// Odd eighths between -3 and 3: never 0, and exact in every floating type.
inline Dense sample(const Indices& shape, Index seed) {
  return map(integers(shape, seed, -12, 12), [](double n) { return (2 * n + 1) / 8; });
}

inline Indices broadcast(Indices a, Indices b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (Index d = 1; d <= length_of(b); ++d) {
    if (item(b, length_of(b) - d) != 1) item(a, length_of(a) - d) = item(b, length_of(b) - d);
  }
  return a;
}

inline Dense zip(const Dense& a, const Dense& b, double (*function)(double, double)) {
  return generate(broadcast(a.shape, b.shape), [&](const Indices& i) { return function(a.at(i), b.at(i)); });
}

inline Dense operator+(const Dense& a, const Dense& b) {
  return zip(a, b, [](double x, double y) { return x + y; });
}
inline Dense operator-(const Dense& a, const Dense& b) {
  return zip(a, b, [](double x, double y) { return x - y; });
}
inline Dense operator*(const Dense& a, const Dense& b) {
  return zip(a, b, [](double x, double y) { return x * y; });
}
inline Dense operator/(const Dense& a, const Dense& b) {
  return zip(a, b, [](double x, double y) { return x / y; });
}
inline Dense operator<(const Dense& a, const Dense& b) {
  return zip(a, b, [](double x, double y) { return x < y ? 1.0 : 0.0; });
}
inline Dense operator<=(const Dense& a, const Dense& b) {
  return zip(a, b, [](double x, double y) { return x <= y ? 1.0 : 0.0; });
}
inline Dense equal(const Dense& a, const Dense& b) { return (a <= b) * (b <= a); }
inline Dense not_equal(const Dense& a, const Dense& b) { return scalar(1) - equal(a, b); }

inline Dense where(const Dense& condition, const Dense& a, const Dense& b) {
  return generate(broadcast(condition.shape, broadcast(a.shape, b.shape)),
                  [&](const Indices& i) { return condition.at(i) != 0 ? a.at(i) : b.at(i); });
}

inline Dense truncate(const Dense& x) {
  return map(x, [](double v) { return std::trunc(v); });
}
inline Dense relu(const Dense& x) {
  return map(x, [](double v) { return v < 0 ? 0 : v; });
}
inline Dense abs(const Dense& x) {
  return map(x, [](double v) { return std::abs(v); });
}
inline Dense exp(const Dense& x) {
  return map(x, [](double v) { return std::exp(v); });
}
inline Dense log(const Dense& x) {
  return map(x, [](double v) { return std::log(v); });
}
inline Dense sqrt(const Dense& x) {
  return map(x, [](double v) { return std::sqrt(v); });
}
inline Dense tanh(const Dense& x) {
  return map(x, [](double v) { return std::tanh(v); });
}
inline Dense sigmoid(const Dense& x) {
  return map(x, [](double v) { return 1 / (1 + std::exp(-v)); });
}

// The activations take their limit at -infinity.
inline Dense silu(const Dense& x) {
  return map(x, [](double v) { return v == -infinity ? 0 : v / (1 + std::exp(-v)); });
}
inline Dense gelu(const Dense& x) {
  return map(x, [](double v) { return v == -infinity ? 0 : v * (1 + std::erf(v / std::sqrt(2.0))) / 2; });
}
inline Dense gelu_tanh(const Dense& x) {
  return map(x, [](double v) {
    const double inner = std::sqrt(2 / std::acos(-1.0)) * (v + 0.044715 * v * v * v);
    return v == -infinity ? 0 : v * (1 + std::tanh(inner)) / 2;
  });
}

inline Dense reshape(Dense x, const Indices& shape) { return {shape, std::move(x.values)}; }

inline Dense drop(Dense x, Index dim) {
  x.shape.erase(x.shape.begin() + dim);
  return x;
}

inline Dense transpose(const Dense& x, Index first, Index second) {
  const auto swapped = [=](Indices list) {
    std::swap(item(list, first), item(list, second));
    return list;
  };
  return generate(swapped(x.shape), [&](const Indices& i) { return x.at(swapped(i)); });
}

// Replaces each line along `dim` by one of `length` elements, of which `element(line, i)` is the i-th.
inline Dense along(const Dense& x, Index dim, Index length, const std::function<double(Values&, Index)>& element) {
  Indices shape = x.shape;
  item(shape, dim) = length;
  return generate(shape, [&](const Indices& index) {
    Values line;
    Indices source = index;
    for (Index& i = item(source, dim) = 0; i < item(x.shape, dim); ++i) line.push_back(x.at(source));
    return element(line, item(index, dim));
  });
}

inline Dense slice(const Dense& x, Index dim, Index start, Index length) {
  return along(x, dim, length, [=](Values& line, Index i) { return item(line, start + i); });
}

inline Dense roll(const Dense& x, Index dim, Index shift) {
  const Index n = item(x.shape, dim);
  return along(x, dim, n, [=](Values& line, Index i) { return item(line, ((i - shift) % n + n) % n); });
}

inline Dense concat(const Dense& a, const Dense& b, Index dim) {
  Indices shape = a.shape;
  item(shape, dim) += item(b.shape, dim);
  return generate(shape, [&](Indices i) {
    if (item(i, dim) < item(a.shape, dim)) return a.at(i);
    item(i, dim) -= item(a.shape, dim);
    return b.at(i);
  });
}

inline Dense flatten(const Dense& x) { return {{count_of(x.shape)}, x.values}; }

inline Dense sum(const Dense& x, Index dim) {
  const auto total = [](Values& line, Index) {
    double result = 0;
    for (const double value : line) result += value;
    return result;
  };
  return drop(along(x, dim, 1, total), dim);
}

inline Dense mean(const Dense& x, Index dim) { return sum(x, dim) / scalar(double(item(x.shape, dim))); }

// The index of the element that comes `place`-th: NaN first, then by descending value, then by index.
inline Index placed(const Values& line, Index place) {
  std::vector<bool> taken(line.size());
  std::size_t best = 0;
  for (Index round = 0; round <= place; ++round, taken[best] = true) {
    for (best = 0; taken.at(best);) ++best;
    for (std::size_t i = best; i < line.size() && !std::isnan(line[best]); ++i) {
      if (!taken[i] && !(line[i] <= line[best])) best = i;
    }
  }
  return static_cast<Index>(best);
}

inline Dense top_indices(const Dense& x, Index dim, Index k) {
  return along(x, dim, k, [](Values& line, Index i) { return double(placed(line, i)); });
}
inline Dense top_values(const Dense& x, Index dim, Index k) {
  return along(x, dim, k, [](Values& line, Index i) { return item(line, placed(line, i)); });
}
inline Dense argmax(const Dense& x, Index dim) { return drop(top_indices(x, dim, 1), dim); }
inline Dense max(const Dense& x, Index dim) { return drop(top_values(x, dim, 1), dim); }
inline Dense min(const Dense& x, Index dim) { return max(x * scalar(-1), dim) * scalar(-1); }

inline Dense log_softmax(const Dense& x, Index dim) {
  return along(x, dim, item(x.shape, dim), [](Values& line, Index i) {
    const double peak = item(line, placed(line, 0));
    double total = 0;
    for (const double value : line) total += std::exp(value - peak);
    return item(line, i) - peak - std::log(total);
  });
}
inline Dense softmax(const Dense& x, Index dim) { return exp(log_softmax(x, dim)); }

inline Dense swiglu(const Dense& x) {
  const Index pair = x.dims() - 2;
  return drop(silu(slice(x, pair, 0, 1)) * slice(x, pair, 1, 1), pair);
}

inline Dense normalised(const Dense& x, Index dims, bool centred, double eps) {
  const Index rows = x.count(0, x.dims() - dims);
  Dense flat = reshape(x, {rows, x.count(x.dims() - dims, x.dims())});
  if (centred) flat = flat - reshape(mean(flat, 1), {rows, 1});
  return reshape(flat / sqrt(reshape(mean(flat * flat, 1), {rows, 1}) + scalar(eps)), x.shape);
}
inline Dense rms_norm(const Dense& x, const Dense& w, double eps) { return normalised(x, w.dims(), false, eps) * w; }
inline Dense layer_norm(const Dense& x, const Dense& w, const Dense& bias, double eps) {
  return normalised(x, w.dims(), true, eps) * w + bias;
}

inline Dense linear(const Dense& x, const Dense& w, Index in = 1) {
  Dense y{joined(part_of(x.shape, 0, x.dims() - in), part_of(w.shape, 0, w.dims() - in)), {}};
  const Index inputs = x.count(x.dims() - in, x.dims());
  const Index outputs = w.count(0, w.dims() - in);
  for (Index i = 0, count = count_of(y.shape); i < count; ++i) {
    double total = 0;
    for (Index k = 0; k < inputs; ++k) total += x[i / outputs * inputs + k] * w[i % outputs * inputs + k];
    y.values.push_back(total);
  }
  return y;
}

inline Dense matmul(const Dense& a, const Dense& b) {
  if (b.dims() == 1) return sum(a * b, a.dims() - 1);
  if (a.dims() == 1) return sum(reshape(a, {a.shape[0], 1}) * b, b.dims() - 2);
  Indices right = b.shape;
  right.insert(right.end() - 2, 1);
  const Dense products = reshape(a, joined(a.shape, {1})) * reshape(b, right);
  return sum(products, products.dims() - 2);
}

inline Dense embedding(const Dense& table, const Dense& ids) {
  return generate(joined(ids.shape, part_of(table.shape, 1, table.dims())), [&](const Indices& i) {
    return table.at(joined({Index(ids.at(part_of(i, 0, ids.dims())))}, part_of(i, ids.dims(), length_of(i))));
  });
}

inline Dense cross_entropy(const Dense& logits, const Dense& targets, double smoothing = 0, double ignored = -100) {
  const Dense logs = log_softmax(logits, targets.dims());
  const Dense uniform = mean(logs, targets.dims());
  double total = 0;
  double counted = 0;
  for (Index row = 0; row < length_of(targets.values); ++row) {
    if (targets[row] == ignored) continue;
    if (smoothing < 1) total -= (1 - smoothing) * logs[row * logits.shape.back() + Index(targets[row])];
    if (smoothing > 0) total -= smoothing * uniform[row];
    ++counted;
  }
  return scalar(total / counted);
}

using Words = std::array<std::uint64_t, 4>;

// Philox4x32-10, with each 32-bit word held in 64.
inline Words philox(Words counter, std::uint64_t key) {
  constexpr std::uint64_t low = 0xffffffff;
  for (std::uint64_t round = 0; round < 10; ++round) {
    const std::uint64_t a = counter[0] * 0xd2511f53;
    const std::uint64_t b = counter[2] * 0xcd9e8d57;
    counter = {((b >> 32U) ^ counter[1] ^ (key + round * 0x9e3779b9)) & low, b & low,
               ((a >> 32U) ^ counter[3] ^ ((key >> 32U) + round * 0xbb67ae85)) & low, a & low};
  }
  return counter;
}

inline Dense normal(const Indices& shape, std::uint64_t key) {
  std::uint64_t next = 0;
  return generate(shape, [&](const Indices&) {
    const std::uint64_t i = next++;
    const Words words = philox({i / 4, 0, 0, 0}, key);
    const double radius = std::sqrt(-2 * std::log((double(words[i & 2U]) + 0.5) / 0x1p32));
    const double angle = 2 * std::acos(-1.0) * double(words[(i & 2U) + 1]) / 0x1p32;
    return radius * (i % 2 == 0 ? std::cos(angle) : std::sin(angle));
  });
}

inline Dense dropout(Dense x, double p, std::uint64_t key) {
  for (std::size_t i = 0; i < x.values.size(); ++i) {
    const bool is_dropped = double(philox({i / 4, 0, 1, 0}, key)[i % 4]) < std::floor(p * 0x1p32);
    x.values[i] = is_dropped ? 0 : x.values[i] / (1 - p);
  }
  return x;
}

}  // namespace reference

// Compares results with the reference, on every rank: their values, their replicas' bits and the traffic they took.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <vector>

#include "support/pieces.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"
#include "typeshard/runtime/host_collectives.hpp"
#include "typeshard/typeshard.hpp"

namespace support {

using typeshard::dyn;
using typeshard::Traffic;
using typeshard::detail::SourceLocation;

using R = typeshard::Replicate;
using P = typeshard::Partial<>;
using S0 = typeshard::Shard<0>;
using S1 = typeshard::Shard<1>;
using S2 = typeshard::Shard<2>;

// Tensors on a Plane whose extents are all dynamic.
template <class Dp, class Tp, class T = float>
using Scalar = typeshard::Tensor<T, typeshard::Shape<>, Plane, Dp, Tp>;
template <class Dp, class Tp, class T = float>
using Vector = typeshard::Tensor<T, typeshard::Shape<dyn>, Plane, Dp, Tp>;
template <class Dp, class Tp, class T = float>
using Matrix = typeshard::Tensor<T, typeshard::Shape<dyn, dyn>, Plane, Dp, Tp>;
template <class Dp, class Tp, class T = float>
using Batch = typeshard::Tensor<T, typeshard::Shape<dyn, dyn, dyn>, Plane, Dp, Tp>;

template <class T, Index... E>
using LocalOf = typeshard::LocalTensor<T, typeshard::LocalShape<E...>, Device>;

// With extents of about 5, these give even, short and empty pieces.
inline const Sizes planes[] = {{1, 1}, {1, 2}, {3, 1}, {2, 2}, {1, 4}, {2, 3}};

template <class M = Plane, class F>
void on_planes(F&& body) {
  for (const Sizes& sizes : planes) on_mesh<M>(sizes, body);
}

template <class F>
void on_planes_and_views(F&& body) {
  for (const Sizes& sizes : planes) on_mesh_and_view<Plane>(sizes, body);
}

template <class Expected, class X>
X typed(X x) {
  static_assert(std::same_as<X, Expected>);
  return x;
}

// One all-gather of `bytes` from each member of a group.
inline Traffic gathered(Index members, Index bytes) { return {members > 1 ? 1 : 0, (members - 1) * bytes}; }

inline constexpr Index any_bytes = -1;

// Each call accounts for all the traffic since the one before, so the default asserts that there was none.
class Expect {
 public:
  explicit Expect(const typeshard::detail::MeshHandle& mesh) : mesh_(mesh), seen_(mesh.traffic()) {}

  // Up to a few roundings of the element type.
  template <class X>
  void operator()(const X& x, const Dense& expected, Traffic traffic = {}, SourceLocation where = {}) {
    spent(traffic, where);
    const auto whole = to_vector(x);
    compare(*array_of(x), whole.data(), expected, 1, where);
  }

  template <class X>
  void exactly(const X& x, const Dense& expected, Traffic traffic = {}, SourceLocation where = {}) {
    spent(traffic, where);
    const auto whole = to_vector(x);
    compare(*array_of(x), whole.data(), expected, 0, where);
  }

  // The action throws an Error that has these words, this rank, and the place of this call.
  template <class F>
  void refusal(F&& action, std::initializer_list<const char*> words, SourceLocation where = {}) {
    examine(error_of(action), words, where);
  }

  [[gnu::noinline]] void spent(Traffic expected, SourceLocation where = {}) {
    const Traffic now = mesh_.traffic();
    const Index collectives = now.collectives - seen_.collectives;
    const Index bytes = now.bytes_received - seen_.bytes_received;
    if (collectives != expected.collectives ||
        (expected.bytes_received != any_bytes && bytes != expected.bytes_received)) {
      fail(where, typeshard::detail::join({collectives, " collectives and ", bytes, " bytes, not ",
                                           expected.collectives, " and ", expected.bytes_received}));
    }
    seen_ = now;
  }

 private:
  [[gnu::noinline]] void fail(SourceLocation where, const std::string& problem) const {
    const std::string text =
        typeshard::detail::join({problem, "\n  on rank ", mesh_.rank(), " of ", device_mesh_of(mesh_).describe()});
    ADD_FAIL_CHECK_AT(where.file, where.line, text);
  }

  static double tolerance_of(DType type) {
    if (type == DType::f32) return 4e-6;
    if (type == DType::f64) return 1e-13;
    if (type == DType::bf16) return 0x1p-7;
    return type == DType::f16 ? 0x1p-10 : 0;
  }

  [[gnu::noinline]] void compare(const typeshard::detail::TensorImpl& x, const void* whole, const Dense& expected,
                                 double slack, SourceLocation where) {
    const Indices shape = shape_of(x.layout);
    const Values values = decoded(x.layout.dtype, whole, static_cast<std::size_t>(reference::count_of(shape)));
    if (x.layout.axes > 0 && !is_same_on_all_ranks(x.mesh, values)) fail(where, "the ranks' bits differ");
    seen_ = mesh_.traffic();
    if (shape != expected.shape) return fail(where, "another shape: " + describe(x.layout, x.mesh.names()));

    // A sum that cancels keeps the error of its terms, for which the largest element stands.
    double largest = 0;
    for (const double value : expected.values) largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double want = expected.values[i];
      const double limit = slack * tolerance_of(x.layout.dtype) * (std::abs(want) + largest / 4);
      if (values[i] == want || (std::isnan(values[i]) && std::isnan(want))) continue;
      if (std::isfinite(want) && std::abs(values[i] - want) <= limit) continue;
      return fail(where, typeshard::detail::join({"element ", Index(i), " is ", std::to_string(values[i]), ", not ",
                                                  std::to_string(want), ", in ", describe(x.layout, x.mesh.names())}));
    }
  }

  // Each rank's copy of the whole includes its own replica.
  static bool is_same_on_all_ranks(const typeshard::detail::DeviceMesh& mesh, const Values& values) {
    std::uint64_t digest = 0;
    for (const double value : values)
      digest = digest * 0x100000001b3U + (digest >> 40U) + __builtin_bit_cast(std::uint64_t, value);
    Indices all(static_cast<std::size_t>(mesh.size()));
    all_gather_on_host(mesh, &digest, sizeof digest, all.data(), {"a test", SourceLocation{}});
    return all == Indices(all.size(), all[0]);
  }

  [[gnu::noinline]] void examine(const std::string& message, std::initializer_list<const char*> words,
                                 SourceLocation where) {
    bool fits = message.starts_with("typeshard: ");
    for (const char* part : words) fits = fits && mentions(message, part);
    const std::string origin = typeshard::detail::join({"on rank ", mesh_.rank(), ", at ", where.file, ":"});
    const std::size_t found = message.find(origin);
    // Compilers differ on which line of a call that spans several is the call's.
    fits = fits && found != std::string::npos && std::abs(std::atoi(&message[found + origin.size()]) - where.line) <= 1;
    if (!fits) fail(where, "unexpected message: " + message);
    seen_ = mesh_.traffic();
  }

  typeshard::detail::MeshHandle mesh_;
  Traffic seen_;
};

}  // namespace support

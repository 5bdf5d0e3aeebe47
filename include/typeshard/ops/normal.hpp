// Random tensors. Each element depends only on the key and its global index, so any mesh gives the same bits.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/core/random.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace op {

/// Mesh, shape.
template <class T, class... P>
struct normal {
  template <AnyMesh M, AnyShape S>
  static constexpr InferResult infer() {
    if (!Floating<T>) return rules::refuse_integer(dtype_of<T>);
    return rules::whole_values(detail::declare<M, P...>(dtype_of<T>, declared_extents<S>, S::is_local));
  }
};

/// Mesh, shape.
template <class T, class... P>
struct uniform : normal<T, P...> {};

}  // namespace op

namespace detail {

struct NormalValues {
  std::uint64_t seed;
  double stddev;
  Index block = -1;
  double values[4] = {};

  TYPESHARD_KERNEL double operator()(Index index) {
    if (index >> 2 != block) to_normals(random_words(seed, Stream::normal, block = index >> 2), values);
    return pick(values, index & 3) * stddev;
  }
};

template <Device D, Floating T>
[[gnu::noinline]] Array make_normal(const TensorSpec& plan, Key key, double stddev, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array y = allocate(plan.mesh, checked_layout(plan, site), site);
  require_scale(stddev, "a standard deviation", plan.mesh, site);
  check_arguments(plan.mesh, {key.seed(), argument_bits(stddev)}, site);
  Kernels<D>::map_indexed(plan.mesh.rank().queue(), NormalValues{key.seed(), stddev},
                          copy_between(whole_box(y->layout), y->box), y->as<T>());
  return created(scope, std::move(y), site);
}

// Each element has two words, and takes as many of their leading bits as T's mantissa holds.
template <Floating T>
struct UniformValues {
  std::uint64_t seed;
  double low, high;
  Index block = -1;
  RandomWords words{};

  TYPESHARD_KERNEL double operator()(Index index) {
    constexpr unsigned bits = std::same_as<T, double>  ? 53
                              : std::same_as<T, float> ? 24
                              : std::same_as<T, f16>   ? 11
                                                       : 8;
    if (index >> 1 != block) words = random_words(seed, Stream::uniform, block = index >> 1);
    const std::uint64_t both =
        std::uint64_t{pick(words.word, index % 2 * 2)} << 32U | pick(words.word, index % 2 * 2 + 1);
    const double fraction = static_cast<double>(both >> (64 - bits)) / static_cast<double>(std::uint64_t{1} << bits);
    // Fused by name, so that the bits do not depend on the compiler. Rounding may reach `high`, which is left out.
    const double value = math::fma(fraction, high - low, low);
    return static_cast<Wide<T>>(convert<T>(value)) < static_cast<Wide<T>>(convert<T>(high)) ? value : low;
  }
};

template <Device D, Floating T>
[[gnu::noinline]] Array make_uniform(const TensorSpec& plan, Key key, double low, double high, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array y = allocate(plan.mesh, checked_layout(plan, site), site);
  if (!(low <= high) || !__builtin_isfinite(high - low))
    fail(site, {"uniform takes finite bounds, the lower one first"});
  check_arguments(plan.mesh, {key.seed(), argument_bits(low), argument_bits(high)}, site);
  Kernels<D>::map_indexed(plan.mesh.rank().queue(), UniformValues<T>{key.seed(), low, high},
                          copy_between(whole_box(y->layout), y->box), y->as<T>());
  return created(scope, std::move(y), site);
}

}  // namespace detail

/// Values from `low` up to, but not including, `high`. `P...` is Shard or Replicate. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S>
auto uniform(const M& mesh, const S& shape, Key key, double low = 0, double high = 1,
             detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::uniform<T, P...>, M, S>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(detail::make_uniform<typename M::device_type, T>(
        {device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>}, key, low, high,
        {"uniform", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// Normal values of mean 0. `P...` is Shard or Replicate. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S>
auto normal(const M& mesh, const S& shape, Key key, double stddev = 1, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::normal<T, P...>, M, S>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(detail::make_normal<typename M::device_type, T>(
        {device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>}, key, stddev,
        {"normal", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto normal(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const auto&... /*rest*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

template <class... P, detail::AnyMesh M>
auto normal(const M& /*mesh*/, detail::NotAShape /*shape*/, const auto&... /*rest*/) {
  return detail::misused<detail::rule::needs_shape, M>();
}

template <Element T, class... P, detail::AnyMesh M, class... Rest>
  requires detail::WithoutKey<Rest...>
auto normal(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const Rest&... /*rest*/) {
  return detail::misused<detail::rule::needs_key, M, Rest...>();
}

}  // namespace typeshard

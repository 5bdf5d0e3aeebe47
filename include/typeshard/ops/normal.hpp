// Random tensors. Each element depends only on the key and its global index, so any mesh gives the same bits.
#pragma once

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

}  // namespace detail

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

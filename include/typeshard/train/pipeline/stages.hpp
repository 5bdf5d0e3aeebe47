// Checks the types of a user's `stages` object, and adapts it to the pipeline's untyped interface.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "typeshard/ops/gradients.hpp"
#include "typeshard/train/pipeline/step.hpp"

namespace typeshard::detail::pipeline {

template <class Stages>
concept HasInput = requires(Stages& stages, const MicroBatch& batch) { stages.input(batch); } &&
                   MeshTensor<std::remove_cvref_t<decltype(std::declval<Stages&>().input(MicroBatch{}))>>;

// The type of the activations that pass between stages.
template <HasInput Stages>
using Activation = std::remove_cvref_t<decltype(std::declval<Stages&>().input(MicroBatch{}))>;

// The call_* functions return void if `Stages` has no matching member.
template <class Stages, class X>
auto call_layer(Stages& stages, Index layer, const X& x, const MicroBatch& batch) {
  if constexpr (requires { stages.layer(layer, x, batch); }) return stages.layer(layer, x, batch);
}

template <class Stages, class X>
auto call_loss(Stages& stages, const X& x, const MicroBatch& batch) {
  if constexpr (requires { stages.loss(x, batch); }) return stages.loss(x, batch);
}

template <class Stages>
auto call_shape(Stages& stages, [[maybe_unused]] Index layer, const MicroBatch& batch) {
  if constexpr (requires { stages.shape(layer, batch); }) {
    return stages.shape(layer, batch);
  } else if constexpr (requires { stages.shape(batch); }) {
    return stages.shape(batch);
  } else if constexpr (std::default_initializable<typename Activation<Stages>::shape_type>) {
    using S = typename Activation<Stages>::shape_type;
    if constexpr (product(declared_extents<S>.at, 0, S::dims) != dyn) return S{};
  }
}

// The return types of a model's members, so that compile errors name those types and not the model's.
template <class Stages>
struct StageTypes {
  using input = void;
  using layer = void;
  using loss = void;
  using shape = void;
};

template <HasInput Stages>
struct StageTypes<Stages> {
  using input = Activation<Stages>;
  using layer = decltype(call_layer(std::declval<Stages&>(), 0, std::declval<input>(), {}));
  using loss = decltype(call_loss(std::declval<Stages&>(), std::declval<input>(), {}));
  using shape = decltype(call_shape(std::declval<Stages&>(), 0, {}));
};

// Whether mesh `Stage` has only axes of mesh `Whole`, and not the pipeline axis `A`.
template <class Whole, class A, class Stage>
inline constexpr bool is_stage_of = false;
template <class Whole, class A, class D, class... Axes>
inline constexpr bool is_stage_of<Whole, A, Mesh<D, Axes...>> =
    std::same_as<D, typename Whole::device_type> &&
    ((!std::same_as<Axes, A> && MeshTraits<Whole>::template index_of<Axes>() >= 0) && ...);

constexpr Status require_alike(const Layout& given, const Layout& boundary) {
  Status status = rules::same_tensor(given, boundary);
  if (!status.ok()) status.rule = rule::stage_shape;
  for (int a = 0; a < given.axes && status.ok(); ++a) {
    if (encode_placement(given, a) == encode_placement(boundary, a)) continue;
    status = refuse_placements(rule::stage_placement, given, boundary, a);
  }
  return status;
}

template <class D, class... Axes, AnyMesh M>
Mesh<D, Axes...> view_like(std::type_identity<Mesh<D, Axes...>> /*type*/, const M& mesh, SourceLocation where) {
  return submesh<Axes...>(mesh, where);
}

template <HasInput Stages>
class TypedStages final : public UntypedStages {
  using X = Activation<Stages>;
  using Loss = typename StageTypes<Stages>::loss;
  using D = typename X::device_type;

 public:
  using wide_type = Wide<typename Loss::element_type>;

  TypedStages(Stages& stages, const DeviceMesh& mesh, const CallSite& site)
      : stages_(stages), mesh_(mesh), site_(site) {
    autograd::engine_for<D, wide_type>(mesh.rank());
  }

  Layout layout(Index layer, const MicroBatch& batch) override {
    const typename X::shape_type shape(call_shape(stages_, layer, batch), site_.where);
    return mesh_.rank().as_held(with_placements(
        with_shape(mesh_.grid().layout, dtype_of<typename X::element_type>, extents_of(shape)), packed<Traits<X>>));
  }

  double weight(const MicroBatch& batch) override {
    if constexpr (requires { stages_.weight(batch); }) {
      return static_cast<double>(stages_.weight(batch));
    } else {
      return static_cast<double>(batch.rows);
    }
  }

  Array input(const MicroBatch& batch) override { return array_of(stages_.input(batch)); }

  Array layer(Index layer, Array x, const MicroBatch& batch) override {
    return converted(array_of(call_layer(stages_, layer, X(std::move(x)), batch)),
                     declared_extents<typename X::shape_type>, site_);
  }

  Array loss(Array x, const MicroBatch& batch) override { return array_of(call_loss(stages_, X(std::move(x)), batch)); }

  void track(const Array& x, const CallSite& site) override { autograd::track<D, typename X::element_type>(x, site); }

  void backward(const Array& loss, const CallSite& site) override {
    run_backward<D, typename Loss::element_type>(loss, nullptr, site);
  }

 private:
  Stages& stages_;
  const DeviceMesh& mesh_;
  CallSite site_;
};

}  // namespace typeshard::detail::pipeline

namespace typeshard::op {

/// What a model's `input` returns, the whole mesh, and what its `layer`, `loss` and `shape` return.
template <class A>
struct pipeline {
  template <class X, AnyMesh Whole, class Y, class Loss, class S>
  static constexpr InferResult infer() {
    if constexpr (Traits<X>::is_refused || Traits<Y>::is_refused || Traits<Loss>::is_refused) {
      return Status{already_refused};
    } else if constexpr (!AnyTensor<X> || !AnyShape<S>) {
      return Status{rule::stage_members};
    } else if constexpr (!MeshTensor<Y> || !MeshTensor<Loss>) {
      return Status{rule::stage_input};
    } else if constexpr (!detail::pipeline::is_stage_of<Whole, A, typename X::mesh_type> ||
                         MeshTraits<typename Loss::mesh_type>::template index_of<A>() >= 0) {
      return Status{rule::stage_mesh};
    } else {
      const Layout& x = Traits<X>::declared;
      const Status statuses[] = {
          op::backward::infer<X, X>().status,
          check_operands<X, Y>(),
          detail::pipeline::require_alike(Traits<Y>::declared, x),
          S::is_local ? Status{rule::local_for_global} : Status{},
          detail::pipeline::require_alike(
              with_placements(with_shape(x, x.dtype, declared_extents<S>), pack_placements(x)), x),
          op::backward::infer<Loss>().status,
          reduction_of(Traits<Loss>::declared) == Reduction::sum ? Status{} : Status{rule::partial_extremum},
      };
      for (const Status& status : statuses) {
        if (!status.ok()) return status;
      }
      return x;
    }
  }
};

}  // namespace typeshard::op

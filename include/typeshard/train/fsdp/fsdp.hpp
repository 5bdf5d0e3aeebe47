// FSDP: each rank along a mesh axis keeps a shard of the parameters, of their gradients and of the optimizer state.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "typeshard/train/fsdp/unit.hpp"
#include "typeshard/train/parameters.hpp"

namespace typeshard {

/// The last argument of `fully_shard`.
struct FsdpOptions {
  /// Keeps the unit gathered from its forward pass until its backward pass, like `reshard_after_forward=False`.
  bool keep_gathered = false;
};

namespace detail::fsdp {

// Collects the trainable tensors of a module.
class TensorCollector : public ParameterVisitor<TensorCollector> {
 public:
  static constexpr bool needs_names = false;

  template <Device D, Element T, bool IsTrained>
  void take(const std::string& /*name*/, const base::Handle& x, const CallSite& site) {
    if (!IsTrained || !Floating<T>) return;
    described(array_of(x), site);
    arrays.push_back(array_of(x));
  }

  std::vector<Array> arrays;
};

inline Unit* unit_of(const TensorImpl& x) {
  const autograd::GradNode* leaf = autograd::origin_of(x);
  return leaf != nullptr ? static_cast<Unit*>(leaf->fsdp_hook.get()) : nullptr;
}

TYPESHARD_COLD inline void make_unit(const TensorCollector& part, std::string_view axis_name,
                                     const FsdpOptions& options, SourceLocation where) {
  if (part.arrays.empty()) return;
  const CallSite site{"fully_shard", where};
  const DeviceMesh& some_mesh = part.arrays[0]->mesh;
  const Ref<Unit> unit(new Unit(some_mesh.rank(), part.arrays.size(), options.keep_gathered, where));
  std::unordered_map<Unit*, std::unordered_set<const TensorImpl*>> earlier;
  for (const Array& x : part.arrays) {
    if (Unit* other = unit_of(*x)) earlier[other].insert(x.get());
  }
  for (const auto& [other, members] : earlier) {
    if (members.size() == other->size()) other->note_parent(part.arrays.size());
  }
  bool has_axis = false;
  for (const Array& x : part.arrays) {
    for (int a = 0; a < x->layout.axes; ++a) {
      if (axis_name != x->mesh.names().at[a]) continue;
      has_axis = true;
      if (unit_of(*x) == nullptr && x->layout.dims > 0 && x->layout.placement[a].is_replicate())
        unit->add_param(*x, a, site);
    }
  }
  if (has_axis) return;
  fail_on(some_mesh.rank().index(), site, rule::axis_missing.text,
          join({"axis ", std::string(axis_name), ", mesh ", some_mesh.describe()}));
}

}  // namespace detail::fsdp

/// Makes an FSDP unit of the parameters of `part`, a layer or tensor, that are Replicate along axis `A` and in no unit
/// yet: each rank keeps a shard, split inside any other axis's. Call it for each block and then for the whole model,
/// before making an optimizer. The handles keep their types, and have values only while `Gathered`. No communication.
template <detail::AnyAxis A, detail::Listable Part>
void fully_shard(const Part& part, const FsdpOptions& options = {}, detail::SourceLocation where = {}) {
  detail::fsdp::TensorCollector tensors;
  tensors.add("", part, where);
  detail::fsdp::make_unit(tensors, A::name, options, where);
}

/// While `const Gathered use(part);` lives, the FSDP units that hold the tensors of `part` are gathered, except nested
/// units that were sharded before `part` itself. It costs one all-gather a unit, and prefetches the unit that came next
/// in the previous forward pass. The backward pass does its own gathers. Without `fully_shard` it does nothing.
class [[nodiscard]] Gathered {
 public:
  template <detail::Listable Part>
  [[nodiscard]] explicit Gathered(const Part& part, detail::SourceLocation where = {}) : Gathered() {
    detail::fsdp::TensorCollector tensors;
    tensors.add("", part, where);
    open(tensors, {"Gathered, which must be of the same part on all ranks,", where});
  }
  Gathered(const Gathered&) = delete;
  Gathered& operator=(const Gathered&) = delete;

  ~Gathered() {
    for (const detail::Array& x : bound_) detail::fsdp::unit_of(*x)->unbind(*x, detail::autograd::origin_of(*x)->slot);
    for (const detail::Ref<Unit>& unit : units_) unit->close();
  }

 private:
  using Unit = detail::fsdp::Unit;

  // The public constructor delegates to this one, so that the destructor runs if `open` throws.
  Gathered() = default;

  void open(const detail::fsdp::TensorCollector& part, const detail::CallSite& site) {
    for (const detail::Array& x : part.arrays) {
      Unit* unit = detail::fsdp::unit_of(*x);
      if (unit == nullptr || unit->is_nested_in(part.arrays.size())) continue;
      if (units_.empty() || units_.back().get() != unit) {
        unit->open(site);
        units_.push_back(detail::Ref<Unit>::share(*unit));
      }
      bound_.push_back(x);
      unit->bind(*x, detail::autograd::origin_of(*x)->slot);
    }
  }

  std::vector<detail::Ref<Unit>> units_;
  std::vector<detail::Array> bound_;
};

/// The full `w.grad()` as a separate tensor. If `fully_shard` has split `w`, this takes one all-gather.
template <detail::MeshTensor X>
X gather_grad(const X& w, detail::SourceLocation where = {}) {
  const detail::CallSite site{"gather_grad", where};
  const detail::TensorImpl& whole = described(array_of(w), site);
  const detail::Array gradient = detail::autograd::gradient_of(detail::autograd::stored(array_of(w)), site);
  detail::OpScope scope(whole.rank(), site);
  scope.add_operand(*gradient);
  return X(finished(scope, detail::move_to(*gradient, {whole.mesh, whole.layout}, site), site));
}

}  // namespace typeshard

// Prepares operands for a kernel: slices them to fit a rule's answer, and lines them up for broadcasting.
#pragma once

#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/runtime/entry.hpp"
#include "typeshard/runtime/tape.hpp"
#include "typeshard/sharding/alignment.hpp"
#include "typeshard/sharding/operations.hpp"

namespace typeshard::detail::compute {

// A tensor argument, with what its type says beyond its layout: which extents are a static 1.
struct Argument {
  const Array& array;
  Mask units = 0;
};

// x in a layout that needs nothing from other ranks. It may share x's memory, so it must not become a result.
[[gnu::noinline]] inline Array fit(const Array& x, const Layout& layout, const CallSite& site) {
  if (layout == x->layout) return x;
  const Box box = own_box(x->mesh, layout);
  const bool is_counted = contributes(x->layout, layout, x->mesh.coordinate());
  const Copy loops = copy_between(x->box, box);
  if (is_counted && is_one_run(loops)) return alias(*x, x->mesh, layout, box, loops.offset[0]);
  Array result = allocate(x->mesh, layout, box, site);
  if (is_counted) {
    copy(*x, *result, loops);
  } else {
    fill_identity(*result, reduction_of(layout));
  }
  return result;
}

// An operation that its rule has accepted.
class Accepted {
 public:
  Accepted(const Aligned& aligned, const DeviceMesh& mesh, const CallSite& site)
      : aligned_(aligned), mesh_(mesh), site_(site) {
    if (!aligned.outcome.ok()) refuse_operands();
  }

  [[gnu::noinline]] Array operand(int k, const Array& x) const {
    return fit(x, fitted_layout(aligned_.pattern, aligned_.agreed, k), site_);
  }
  Array result() const { return allocate(mesh_, layout(), site_); }
  const Layout& layout() const { return aligned_.outcome.layout; }

 private:
  [[noreturn]] TYPESHARD_COLD void refuse_operands() const {
    std::string facts = describe_facts(aligned_.outcome.status, mesh_.names());
    for (int k = 0; k < aligned_.pattern.count; ++k) {
      append(facts, {k == 0 ? "\n  of " : " and ", describe(*aligned_.pattern.operand[k].layout, mesh_.names())});
    }
    fail_on(mesh_.rank().index(), site_, aligned_.outcome.status.rule.text, facts);
  }

  const Aligned& aligned_;
  const DeviceMesh& mesh_;
  const CallSite& site_;
};

inline Array allocate_result(const InferResult& outcome, const DeviceMesh& mesh, const CallSite& site) {
  require(outcome.status, mesh, site);
  return allocate(mesh, outcome.layout, site);
}

// Walks dimensions [0, dims) of `result`. Each operand's dimensions [0, ends[k]) line up with the last of those, and
// it stands still along the ones that it lacks or stretches. Null operands are scalars.
template <int N>
Loops<N> broadcast_loops(const Box& result, int dims, const Box* const (&operands)[to_size(N)],
                         const int (&ends)[to_size(N)]) {
  Strides own[to_size(N)];
  for (int k = 0; k < N; ++k) own[k] = operands[k] != nullptr ? row_major_strides(*operands[k]) : Strides{};
  Loops<N> loops;
  for (int d = 0; d < dims; ++d) {
    Index strides[to_size(N)] = {};
    for (int k = 0; k < N; ++k) {
      const int dim = d - dims + ends[k];
      if (dim >= 0 && operands[k]->extent[dim] != 1) strides[k] = own[k].at[dim];
    }
    loops.nest(result.extent[d], strides);
  }
  return loops;
}

[[noreturn]] TYPESHARD_COLD inline void raise_bad_id(const Guard& guard, Index id) {
  refuse(guard.rank, guard.site, {rule::id_outside, {{Label::given, id}, {Label::global, guard.limit}}}, {});
}

inline Guard id_guard(const DeviceMesh& mesh, Index limit, const CallSite& site) {
  return {raise_bad_id, mesh.rank().index(), site, limit};
}

inline void require_fraction(double value, const char* name, const DeviceMesh& mesh, const CallSite& site) {
  if (value >= 0 && value <= 1) return;
  fail_on(mesh.rank().index(), site, join({"typeshard: ", name, " lies between 0 and 1"}),
          "given " + std::to_string(value));
}

inline void require_scale(double value, const char* name, const DeviceMesh& mesh, const CallSite& site) {
  if (value >= 0) return;
  fail_on(mesh.rank().index(), site, join({"typeshard: ", name, " is 0 or more"}), "given " + std::to_string(value));
}

}  // namespace typeshard::detail::compute

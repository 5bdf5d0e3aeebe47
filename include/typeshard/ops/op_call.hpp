// The driver that runs every operation: checks, slicing, allocation, tracing, the tape and the agreement digest. It
// knows no types, so it is compiled once.
#pragma once

#include <cstdint>

#include "typeshard/ops/sharding_cache.hpp"
#include "typeshard/runtime/context.hpp"
#include "typeshard/runtime/entry.hpp"
#include "typeshard/runtime/slicing.hpp"
#include "typeshard/runtime/trace.hpp"

namespace typeshard::detail {

// What an operation may say about itself, as `static constexpr OpTraits traits`.
struct OpTraits {
  // The operands that are absent if their handles are empty. Any other must then be `absent_array`, or is refused.
  Mask optional = 0;
  // The operands that may lie on a second mesh. `forward` checks the two against each other.
  Mask second_mesh = 0;
  // The operand whose element type the result has, unless the rule gives another.
  int result_like = 0;
  // Operands of one layout that is not Partial give a result of that layout, so the rule need not be asked.
  bool is_pointwise = false;
  // On two floating tensors, `forward` is only a map of the struct's `Function`, with a result of their type.
  bool is_binary_map = false;
  // It only moves bytes, so one copy of its code serves all devices and element types.
  bool is_untyped = false;
  // Its bits do not depend on how its operands are split, as for the two kinds above, or it sees to that itself. So
  // reproducible mode need not gather them.
  bool takes_any_split = false;
  // Its result is cheap to make again from its operands, and is then not saved by the operations that read it.
  bool rematerialize = false;
  // As for `GradFn`.
  bool keeps_order = false;
  GradFn::Kind kind = GradFn::Kind::operation;
  PartialGradient partial_gradient = PartialGradient::reduced_if_smaller;
};

// An operation for one device and one set of element types. Each function takes the operation's struct as `op`.
struct OpInfo : GradFn {
  const char* name;
  Digest name_digest;
  OpTraits traits;
  DType result_types[max_results];
  PlacementRule rule;
  // Of its arguments that are no tensors, which ranks must agree on. Null if it has none.
  Digest (*digest)(const void* op, const OpCall& call);
  void (*forward)(const void* op, OpCall& call);
  // Those of its first operand that reproducible mode may leave split. Null for none.
  Mask (*independent_dims)(const void* op, const OpCall& call);
};

// A byte for each operand: the dimensions that its type makes a static 1.
using UnitDims = std::uint64_t;

inline const Array absent_array;

class OpCall : public OpState {
 public:
  OpCall(const OpInfo& info, const void* op, const Array* const* given, const CallSite& where)
      : OpState(first_operand(given, where).mesh, where), info_(info), op_(op) {
    call = this;
    for (int k = 0; k < info.operands; ++k) operands_[k] = given_[k] = tracked_[k] = given[k];
  }

  static const TensorImpl& first_operand(const Array* const* given, const CallSite& site) {
    return described(*given[given[0] == &absent_array ? 1 : 0], site);
  }

  const OpInfo& info() const { return info_; }
  const Array& given(int k) const { return *given_[k]; }
  // Once `prepare` has run, sliced to fit. An empty handle if it is absent.
  const Array& operand(int k) const { return *operands_[k]; }
  // Without memory until `forward` asks for it.
  Array& result(int r = 0) { return results_[r]; }

  // For an operation whose rule does not say how an operand is sliced.
  void slice(int k, const Layout& layout) {
    sliced_[k] = fit(*given_[k], layout, site);
    operands_[k] = &sliced_[k];
  }

  bool is_recorded() const {
    for (int k = 0; k < info_.operands; ++k) {
      if (is_tracked(*tracked_[k])) return true;
    }
    return false;
  }

  // Validates the handles, and adds the operands and the arguments to what ranks compare.
  void enter() {
    for (int k = 0; k < info_.operands; ++k) {
      const Array& x = *given_[k];
      if (!x && (&x == &absent_array || has(info_.traits.optional, k))) continue;
      enter_operand(x, has(info_.traits.second_mesh, k) ? usable(x, site).mesh : mesh, site);
    }
    if (info_.digest == nullptr || (rank().op_scope() == nullptr && !rank().checks())) return;
    if (const Digest digest = info_.digest(op_, *this); digest != 0) check_arguments(mesh, {digest}, site);
  }

  // Asks the rule, slices the operands, and makes the results.
  void prepare(UnitDims units) {
    if (const TensorImpl* like = common_layout()) {
      results_[0] = unallocated(mesh, like->layout, like->box);
      results_[0]->layout.dtype = info_.result_types[0];
      return;
    }
    const OpTraits& traits = info_.traits;
    if (Reproducible* mode = rank().reproducible();
        mode != nullptr && !traits.is_pointwise && !traits.is_untyped && !traits.takes_any_split) {
      mode->gather_operands(*this, info_.independent_dims != nullptr ? info_.independent_dims(op_, *this) : 0, units);
    }
    prepare_by_rule(units, true);
  }

  [[gnu::noinline]] void prepare_by_rule(UnitDims units, bool slices) {
    rules::OperandLayout layouts[max_operands];
    for (int k = 0; k < info_.operands; ++k) {
      if (*given_[k]) layouts[k] = {&(*given_[k])->layout, static_cast<Mask>(units >> (8 * k) & 255U)};
    }
    for (int r = 0; r < info_.results; ++r) {
      const ShardingCache::Entry& entry = ShardingCache::find(info_.rule, op_, layouts, info_.operands, r, mesh, site);
      results_[r] = unallocated(mesh, entry.result, entry.box);
      if (r > 0) results_[r]->layout.dtype = info_.result_types[r];
      for (int k = 0; slices && r == 0 && entry.sliced >> k != 0; ++k) {
        if (has(entry.sliced, k)) slice(k, entry.fitted[k]);
      }
    }
  }

  // For reproducible mode: `forward` gets operand k in another layout. The tape saves it as it was, and moves it again.
  void replace_operand(int k, Array moved) {
    operands_[k] = given_[k] = &keep(std::move(moved));
    if (!is_tracked(*tracked_[k])) tracked_[k] = given_[k];
    has_communicated = true;
  }

  // Likewise: the results may be replaced by others, and will be moved to the layouts that they have now.
  void promise_results() {
    for (int r = 0; r < info_.results && !promised_[r]; ++r)
      promised_[r] = unallocated(mesh, results_[r]->layout, results_[r]->box);
    has_communicated = true;
  }

  // The gradient of a result goes to the node of the one that was computed, in whatever placements it comes.
  void deliver_results() {
    for (int r = 0; r < info_.results && promised_[r]; ++r) {
      Array computed = std::exchange(results_[r], move_to(*results_[r], {mesh, promised_[r]->layout}, site));
      results_[r]->origin = computed->origin;
    }
  }

  // Puts the results on the tape, if that is recording.
  void record() {
    if (Tape* tape = recorder(mesh)) record_on(*tape);
  }

  // `forward` sets this to the operands of which the result is a multiple.
  Mask factors = 0;

 private:
  const TensorImpl* common_layout() const {
    if (!info_.traits.is_pointwise) return nullptr;
    const TensorImpl* first = nullptr;
    for (int k = 0; k < info_.operands; ++k) {
      const TensorImpl* x = given_[k]->get();
      if (first == nullptr) {
        first = x;
      } else if (x != nullptr && x->layout != first->layout) {
        return nullptr;
      }
    }
    return first != nullptr && partial_axes(first->layout) == 0 ? first : nullptr;
  }

  // A saved value that is an operand stays tied to it, so that FSDP or rematerialization can supply it instead.
  [[gnu::noinline]] void record_on(Tape& tape) {
    Use uses[max_operands + max_results + max_saved];
    int count = 0;
    for (; count < info_.operands; ++count) uses[count] = {tracked_[count], 0, operands_[count]->get()};
    for (int r = 0; info_.results > 1 && r < info_.results; ++r) uses[count++] = {&results_[r]};
    int position = 0;
    for (const SavedArray& value : saved) {
      int k = 0;
      while (k < info_.operands && (!value.array || uses[k].fitted != value.array.get())) ++k;
      Use& use = k < info_.operands ? uses[k] : uses[count++] = {&value.array};
      use.needed_by |= value.array ? value.needed_by : 0;
      use.saved_as |= bit(position++);
    }
    for (int r = 0; r < info_.results; ++r) {
      tape.record(*results_[r], {info_, uses, count, op_, r, has_communicated, factors}, site);
    }
  }

  const OpInfo& info_;
  const void* op_;
  // As the caller gave them, and as the rule sees them.
  const Array* tracked_[max_operands];
  const Array* given_[max_operands];
  const Array* operands_[max_operands];
  Array sliced_[max_operands];
  Array results_[max_results];
  Array promised_[max_results];
};

// Returns the first result, and writes the others to `more`; the caller owns them all. `name` replaces the
// operation's own in messages.
[[gnu::noinline]] inline TensorImpl* run_op(const OpInfo& info, const void* op, const Array* const* operands,
                                            UnitDims units, SourceLocation where, TensorImpl** more = nullptr,
                                            const char* name = nullptr) {
  const CallSite site{name != nullptr ? name : info.name, where};
  Traced traced = operation_span(site);
  OpCall call(info, op, operands, site);
  OpScope scope(call.rank(), site, info.name_digest);
  call.enter();
  call.prepare(units);
  info.forward(op, call);
  for (int r = 0; r < info.results; ++r) {
    if (!call.result(r)->storage) materialize(*call.result(r), site);
  }
  call.record();
  call.deliver_results();
  for (int r = 0; r < info.results; ++r) {
    if (r > 0) scope.add_argument(1);
    finish(scope, *call.result(r), site);
  }
  trace_result(traced, call.result().get());
  for (int r = 1; r < info.results; ++r) more[r - 1] = call.result(r).release();
  return call.result().release();
}

// Makes and records the result of an operation of one operand that saves just that, without computing it. Its caller
// does so later, with `rematerialize`.
TYPESHARD_COLD inline Array record_without_running(const OpInfo& info, const Array& x, SourceLocation where) {
  const CallSite site{info.name, where};
  const Array* const given[] = {&x};
  OpCall call(info, nullptr, given, site);
  const OpScope scope(call.rank(), site, info.name_digest);
  call.enter();
  call.prepare(0);
  materialize(*call.result(), site);
  call.save({{x}});
  call.record();
  return finished(scope, std::move(call.result()), site);
}

inline Array rematerialize_op(const GradFn& fn, const void* op, const Array* operands, const CallSite& site) {
  const auto& info = static_cast<const OpInfo&>(fn);
  const Array* given[max_operands];
  for (int k = 0; k < max_operands; ++k) given[k] = operands + k;
  OpCall call(info, op, given, site);
  call.prepare(0);
  info.forward(op, call);
  if (!call.result()->storage) materialize(*call.result(), site);
  return std::move(call.result());
}

[[noreturn]] TYPESHARD_COLD inline void fail_without_backward(const void* /*op*/, OpState& state) {
  fail_on(state.rank().index(), state.site,
          "typeshard: the operation has no gradient; give it a member backward(gradients..., result_gradient, "
          "operands...), or detach its operands");
}

}  // namespace typeshard::detail

// How operations tell a rank's tape what they did, and what their gradient rules may ask of it. The tape itself is in
// autograd/, and only a program that asks for gradients compiles it.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "typeshard/runtime/array.hpp"

namespace typeshard::detail {

// Along each axis, the placement of the gradient of a rank's piece: a replica contributes a term to the gradient, and
// every term of a Partial value has the whole gradient.
constexpr Layout dual_of(Layout layout) {
  for (int a = 0; a < layout.axes; ++a) {
    Placement& p = layout.placement[a];
    if (!p.is_shard()) p = p.is_partial() ? Placement{} : partial(Reduction::sum);
  }
  return layout;
}

inline constexpr Mask always = ~Mask{0};

// An operand of a recorded operation, or any other array that its gradient needs, the result included.
struct Use {
  // Null, or an empty handle, if it was left out.
  const Array* given = nullptr;
  // It is saved if one of these operands needs a gradient.
  Mask needed_by = 0;
  // What the kernel was given instead, if that was sliced to fit.
  const TensorImpl* fitted = nullptr;
};

// One operation's turn in the backward pass. A gradient is the whole tensor's, in whatever placements cost least;
// `k` counts the recorded uses.
class BackwardContext {
 public:
  // The result's gradient: split like the result, and Replicate where that is Partial. Where the result is Replicate
  // it may be Partial, which a rule that does not communicate need not notice.
  virtual Array gradient() = 0;
  // The same, never Partial.
  virtual Array whole_gradient() = 0;

  virtual bool wants(int k) const = 0;
  // As the kernel saw it; `saved` only if it was.
  virtual Layout layout(int k) const = 0;
  virtual Array saved(int k) = 0;
  // The same for the last time, after the gradient has been asked for. If it then `is_free`, it may be overwritten.
  virtual Array take_saved(int k) = 0;

  // Uninitialised room for what this rank's piece of the gradient that was just asked for does to its piece of
  // operand k. It has the placements that this stands for, if the result is Replicate only where all operands are.
  virtual Array blank(int k) = 0;
  // Adds to operand k's gradient, unless it needs none: an array of its shape and mesh, in any placements.
  virtual void give(int k, Array gradient) = 0;
  // The same for the contents of a `blank(k)` that lie in another array, of any floating type.
  virtual void give_piece(int k, const Array& piece) = 0;

  // Operand k's gradient so far, if it has this type and the placements of a `blank(k)`; else an empty handle. A rule
  // may add to it in place, instead of giving.
  virtual Array sum_so_far(int k, DType type) = 0;

  // Of the forward call.
  virtual const CallSite& site() const = 0;

 protected:
  ~BackwardContext() = default;
};

// The gradient of a core operation, by name, so that the operation does not compile it. See autograd/rules.hpp.
struct Derivative {
  enum class Of : std::uint8_t {
    move,
    to_local,
    from_local,
    reshape,
    transpose,
    slice,
    concat,
    cast,
    unary,
    binary,
    where,
    swiglu,
    dropout,
    linear,
    matmul,
    sum,
    extremum,
    softmax,
    norm,
    top_k,
    embedding,
    cross_entropy,
  };

  Of operation = Of::move;
  // The operation's other arguments.
  Index first = 0;
  Index second = 0;
  double number = 0;
  // Makes the result again from the uses that any gradient needs, cheaply and without communicating. If it is given,
  // the operations that read the result do not save it.
  Array (*repeat)(const Array (&uses)[3], const Derivative& about, const CallSite& site) = nullptr;
};

// The gradient of any other operation. It must not hold tensors, which belong among the uses.
struct Closure : Erased {
  virtual void operator()(BackwardContext& pass) const = 0;
};

class Tape : public Erased {
 public:
  // Makes `result`, which is new, depend on those of the uses that are tracked, if any is.
  [[gnu::noinline]] void record(const Array& result, std::initializer_list<Use> uses, const Derivative& derivative,
                                const CallSite& site) {
    add(*result, uses, derivative, nullptr, site);
  }

  template <std::invocable<BackwardContext&> Function>
  void record(const Array& result, std::initializer_list<Use> uses, Function backward, const CallSite& site) {
    struct Held final : Closure {
      explicit Held(Function&& given) : function(std::move(given)) {}
      void operator()(BackwardContext& pass) const override { function(pass); }
      Function function;
    };
    const Ref<Closure> rule(new Held(std::move(backward)));
    add(*result, uses, {}, rule.get(), site);
  }

  // `target` has been given the value of x.
  virtual void overwritten(TensorImpl& target, const Array& x, const CallSite& site) = 0;

 private:
  virtual void add(TensorImpl& result, std::initializer_list<Use> uses, const Derivative& derivative, Closure* closure,
                   const CallSite& site) = 0;
};

// Null unless the rank is recording: until a tensor requires a gradient, under NoGrad, and during `backward`.
inline Tape* recorder(const DeviceMesh& mesh) {
  const Gradients& state = mesh.rank().gradients();
  return state.is_on ? static_cast<Tape*>(state.tape.get()) : nullptr;
}

// Whether an operation on x would be recorded. One that saves less at inference asks this first.
inline bool is_tracked(const Array& x) { return x && x->origin && recorder(x->mesh) != nullptr; }

// For an operation on one array whose gradient needs nothing saved. Returns `result`.
[[gnu::noinline]] inline Array recorded(Array result, const Array& x, const Derivative& derivative,
                                        const CallSite& site) {
  if (Tape* tape = recorder(x->mesh)) tape->record(result, {{&x}}, derivative, site);
  return result;
}

// Sets a variable for the length of a scope.
template <class T>
class Assigned {
 public:
  Assigned(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  Assigned(const Assigned&) = delete;
  Assigned& operator=(const Assigned&) = delete;
  ~Assigned() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

// Keeps the operations inside one that records its own gradient off the tape.
struct Unrecorded : Assigned<bool> {
  explicit Unrecorded(Rank& rank) : Assigned(rank.gradients().is_on, false) {}
};

}  // namespace typeshard::detail

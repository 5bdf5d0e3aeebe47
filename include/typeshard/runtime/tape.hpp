// How operations tell a rank's tape what they did, and what their gradients may ask of it. The tape itself is in
// autograd/, and only a program that asks for gradients compiles it.
#pragma once

#include <cstdint>
#include <utility>

#include "typeshard/runtime/array.hpp"
#include "typeshard/sharding/alignment.hpp"

namespace typeshard::detail {

// The placements of the gradient of a rank's piece: Shard stays Shard, Replicate gives Partial, and Partial gives
// Replicate.
constexpr Layout dual_of(Layout layout) {
  for (int a = 0; a < layout.axes; ++a) {
    Placement& p = layout.placement[a];
    if (!p.is_shard()) p = p.is_partial() ? Placement{} : partial(Reduction::sum);
  }
  return layout;
}

inline constexpr int max_results = 4;
inline constexpr int max_saved = 10;
inline constexpr Mask always = ~Mask{0};

// An operand of a recorded operation, or any other array that its gradient needs.
struct Use {
  // Null, or an empty handle, if it was left out.
  const Array* given = nullptr;
  // It is saved if one of these operands needs a gradient.
  Mask needed_by = 0;
  // What the kernel was given instead, if that was sliced to fit.
  const TensorImpl* fitted = nullptr;
  // Its positions among the values that `backward` gets.
  Mask saved_as = 0;
};

namespace autograd {
class Sums;
}  // namespace autograd

struct LocalProduct;
struct OpState;
struct ProductLabels;

// What one operation's gradient may ask of the backward pass. A gradient is that of the whole tensor, in whatever
// placements cost least. `k` counts the operands, and after them the results of an operation that has several.
class BackwardContext {
 public:
  virtual bool needs_gradient(int k) const = 0;
  // As the kernel saw it.
  virtual const Layout& layout(int k) const = 0;
  // The placements of what this rank's piece of the result's gradient adds to its piece of operand k's gradient.
  virtual Layout gradient_layout(int k) = 0;
  // Adds to operand k's gradient, unless it needs none: an array of its shape and mesh, in any placements.
  virtual void accumulate(int k, Array gradient) = 0;
  // The same for memory that holds this rank's piece in `gradient_layout(k)`, in any floating type.
  virtual void accumulate_piece(int k, const Array& piece) = 0;
  // The same for this rank's piece of a tensor that lies like `terms`, to which operand k was broadcast.
  virtual void accumulate_broadcast(int k, const Array& piece, const Layout& terms) = 0;
  // Where operand k's gradient goes.
  virtual autograd::Destination destination(int k) const = 0;
  // Operand k's gradient so far, for a kernel to add to in place, if it has this type and `gradient_layout(k)`.
  virtual Array accumulator(int k, DType type) = 0;
  // For an operation that has `labels`: adds both operands' gradients, which `kernel` computes from the other operand
  // and dy. Until then dy may still be arriving.
  virtual void accumulate_products(void (*kernel)(const LocalProduct&), const Array& a, const Array& b) = 0;
  virtual const autograd::Sums& sums() const = 0;
  // Of the forward call.
  virtual const CallSite& site() const = 0;

  // The arguments of `backward`. The operands' gradients have no memory yet, and are empty if they are not needed.
  Array dx[max_operands];
  // Split like the results, and Replicate where those are Partial. Where a result is Replicate its gradient may be
  // Partial, as the GradFn allows; a `backward` that does not communicate need not notice.
  Array dy[max_results];
  // Empty if no gradient needs it. One that `is_free` may be overwritten.
  Array saved[max_saved];

 protected:
  ~BackwardContext() = default;
};

// What happens before `backward` to a gradient that is Partial where the result is Replicate.
enum class PartialGradient : std::uint8_t {
  // All-reduced if the sum would otherwise be made over far more elements, as for an embedding's table.
  reduced_if_smaller,
  kept,
  reduced,
  // `backward` takes dy in any placements.
  any_placements,
};

// How the tape differentiates one kind of operation. Each function takes the operation's struct as `op`.
struct GradFn {
  enum class Kind : std::uint8_t {
    operation,
    // Its result is its operand in another shape or type.
    view,
    auxiliary_loss,
    // The engine itself differentiates these three, since they cross between meshes.
    redistribute,
    to_local,
    from_local,
  };

  Kind kind = Kind::operation;
  PartialGradient partial_gradient = PartialGradient::reduced_if_smaller;
  void (*backward)(const void* op, OpState& state) = nullptr;
  int operands = 1, results = 1;
  // If not, `backward` gets no `dx`, and accumulates the operands' gradients itself.
  bool writes_gradients = false;
  // Null if it has no members.
  Ref<Erased> (*copy)(const void* op, const void*& copied) = nullptr;
  // Makes the result again from the operands, cheaply, so that the operations that read it need not save it.
  Array (*rematerialize)(const GradFn& self, const void* op, const Array* operands, const CallSite& site) = nullptr;
  // Its result is its operand's elements, in their order, though perhaps in another shape or type.
  bool keeps_order = kind == Kind::redistribute;
  // Set for a product of two operands.
  ProductLabels (*labels)(const Layout& a, const Layout& b, const Layout* bias) = nullptr;
};

inline constexpr GradFn redistribute_backward{GradFn::Kind::redistribute, PartialGradient::kept};
inline constexpr GradFn to_local_backward{GradFn::Kind::to_local};
inline constexpr GradFn from_local_backward{GradFn::Kind::from_local, PartialGradient::kept};

// One call, as the tape is told of it.
struct Recorded {
  const GradFn& fn;
  // The operands come first.
  const Use* uses;
  int count = 1;
  const void* op = nullptr;
  int result = 0;
  // Then rematerializing would communicate too.
  bool has_communicated = false;
  // The operands of which the result is a multiple.
  Mask factors = 0;
};

class Tape : public Erased {
 public:
  // Makes `result`, which is new, depend on those of the operands that are tracked, if any is.
  virtual void record(TensorImpl& result, const Recorded& call, const CallSite& site) = 0;
  // `target` has been given the value of x.
  virtual void overwritten(TensorImpl& target, const Array& x, const CallSite& site) = 0;
};

// Null unless the rank is recording: until a tensor requires a gradient, under NoGrad, and during `backward`.
inline Tape* recorder(const DeviceMesh& mesh) {
  const Gradients& state = mesh.rank().gradients();
  return state.is_on ? static_cast<Tape*>(state.tape.get()) : nullptr;
}

// Whether an operation on x would be recorded. One that saves less at inference asks this first.
inline bool is_tracked(const Array& x) { return x && x->origin && recorder(x->mesh) != nullptr; }

// For a function of one array that the engine itself differentiates.
[[gnu::noinline]] inline void record(TensorImpl& result, const Use& x, const GradFn& fn, const CallSite& site) {
  if (Tape* tape = recorder(result.mesh)) tape->record(result, {fn, &x}, site);
}

// Sets a variable for the length of a scope.
template <class T>
class Assigned {
 public:
  Assigned(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  Assigned(const Assigned&) = delete;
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

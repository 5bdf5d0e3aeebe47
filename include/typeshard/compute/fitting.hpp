// Remembers what placement rules have answered, so that a repeated operation only compares its operands' layouts.
#pragma once

#include "typeshard/compute/operands.hpp"

namespace typeshard::detail::compute {

inline constexpr int max_fitted = 3;

// Null stands for an operand that was left out, and only follows those that were given.
struct Given {
  const Array* at[max_fitted] = {};

  const Layout& operator[](int k) const { return (*at[k])->layout; }
  const Layout* optional(int k) const { return at[k] != nullptr ? &(*this)[k] : nullptr; }
};

// A plain function, so that its answer can depend on nothing but the layouts and one number.
using Judge = Aligned (*)(const Given& operands, Index argument);

class Answers : public Erased {
 public:
  struct Answer : Counted {
    Judge infer = nullptr;
    Index argument = 0;
    const DeviceMesh* mesh = nullptr;
    int count = 0;
    // The operands that do not fit as they are.
    Mask sliced = 0;
    Layout result;
    Box box;
    Layout given[max_fitted];
    Layout fitted[max_fitted];
  };

  // Throws what the rule refuses. The reference lasts until the next call.
  static const Answer& find(Judge infer, Index argument, const Given& operands, const DeviceMesh& mesh,
                            const CallSite& site) {
    Ref<Erased>& kept = mesh.rank().answers();
    if (!kept) kept = Ref<Erased>(new Answers);
    auto key = reinterpret_cast<std::uintptr_t>(infer) + to_size(argument);
    int count = 0;
    for (; count < max_fitted && operands.at[count] != nullptr; ++count) {
      const TensorImpl& x = **operands.at[count];
      key = (key * 1021 + to_size(x.box.count)) * 31 + to_size(x.layout.extent[0]) +
            static_cast<Digest>(x.layout.placement[0].kind) + 4 * static_cast<Digest>(x.layout.dtype);
    }
    Ref<Answer>& slot = static_cast<Answers&>(*kept).slots_[mix(0, key) % slots];
    bool is_known =
        slot && slot->infer == infer && slot->argument == argument && slot->mesh == &mesh && slot->count == count;
    for (int k = 0; is_known && k < count; ++k) is_known = slot->given[k] == operands[k];
    if (!is_known) ask(slot, infer, argument, operands, count, mesh, site);
    return *slot;
  }

 private:
  [[gnu::noinline]] static void ask(Ref<Answer>& slot, Judge infer, Index argument, const Given& operands, int count,
                                    const DeviceMesh& mesh, const CallSite& site) {
    const Aligned aligned = infer(operands, argument);
    const Accepted accepted(aligned, mesh, site);
    if (!slot) slot = Ref<Answer>(new Answer);
    Answer& answer = *slot;
    answer.infer = infer;
    answer.argument = argument;
    answer.mesh = &mesh;
    answer.count = count;
    answer.sliced = 0;
    answer.result = accepted.layout();
    answer.box = own_box(mesh, answer.result);
    for (int k = 0; k < count; ++k) {
      answer.given[k] = operands[k];
      answer.fitted[k] = fitted_layout(aligned.pattern, aligned.agreed, k);
      answer.sliced |= answer.fitted[k] == answer.given[k] ? 0 : bit(k);
    }
  }

  // A fixed number, so that run-time sizes cannot make it grow without bound.
  static constexpr std::size_t slots = 256;
  Ref<Answer> slots_[slots];
};

// The operands as the kernel needs them, and uninitialised room for its result.
struct Fitted {
  Array operand[max_fitted];
  Array result;
};

[[gnu::noinline]] inline Fitted fit_operands(Judge infer, Index argument, const Given& operands, const DeviceMesh& mesh,
                                             const CallSite& site) {
  const Answers::Answer& answer = Answers::find(infer, argument, operands, mesh, site);
  Fitted fitted;
  for (int k = 0; k < answer.count; ++k) {
    fitted.operand[k] = has(answer.sliced, k) ? fit(*operands.at[k], answer.fitted[k], site) : *operands.at[k];
  }
  fitted.result = allocate(mesh, answer.result, answer.box, site);
  return fitted;
}

}  // namespace typeshard::detail::compute

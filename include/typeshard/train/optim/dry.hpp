// The optimizers' kernels in a dry run, which only count their memory traffic.
#pragma once

#include "typeshard/backend/dry/queue.hpp"
#include "typeshard/train/optim/arguments.hpp"

namespace typeshard::detail {

template <>
struct OptimizerKernels<Dry> {
  template <Floating T>
  static void add_squares(Queue& queue, std::span<const Elements> pieces, double* /*total*/) {
    Index elements = 0;
    for (const Elements& piece : pieces) elements += piece.count;
    dry::queue_of(queue).stream(elements, sizeof(T));
  }

  template <Floating T, class Rule>
  static void update(Queue& queue, std::span<const Update<Rule>> pieces) {
    Index bytes = 0;
    for (const Update<Rule>& piece : pieces) {
      bytes += piece.count * 3 * Index{sizeof(T)};
      queue.label(piece.weight, Holding::parameters);
      const void* const states[] = {piece.master, piece.first, piece.second};
      for (const void* state : states) {
        if (state != nullptr) bytes += piece.count * 2 * Index{sizeof(Wide<T>)};
        queue.label(state, Holding::optimizer_state);
      }
    }
    dry::queue_of(queue).stream(bytes, 1);
  }
};

}  // namespace typeshard::detail

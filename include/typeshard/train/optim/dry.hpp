// The optimizers' kernels in a dry run, which only count their memory traffic.
#pragma once

#include "typeshard/backend/dry/queue.hpp"
#include "typeshard/train/optim/arguments.hpp"

namespace typeshard::detail {

template <>
struct OptimizerKernels<Dry> {
  template <Floating T>
  static void add_squares(Queue& queue, const Elements* pieces, Index count, double* /*total*/) {
    Index elements = 0;
    for (Index i = 0; i < count; ++i) elements += pieces[i].count;
    dry::accounts(queue).stream(elements, sizeof(T));
  }

  template <Floating T, class Rule>
  static void update(Queue& queue, const Update<Rule>* pieces, Index count) {
    Index bytes = 0;
    for (const Update<Rule>* piece = pieces; piece != pieces + count; ++piece) {
      bytes += piece->count * 3 * Index{sizeof(T)};
      queue.label(piece->weight, Holding::parameters);
      const void* const states[] = {piece->master, piece->first, piece->second};
      for (const void* state : states) {
        if (state != nullptr) bytes += piece->count * 2 * Index{sizeof(Wide<T>)};
        queue.label(state, Holding::optimizer_state);
      }
    }
    dry::accounts(queue).stream(bytes, 1);
  }
};

}  // namespace typeshard::detail

// Keeps a function, and with it the kernels that it launches, without calling it.
#pragma once

#include "typeshard/cuda.hpp"

template <class... Function>
void keep(Function*... functions) {
  [[maybe_unused]] static void (*volatile kept)();
  for (auto* function : {reinterpret_cast<void (*)()>(functions)...}) kept = function;
}

// The forward and the backward of operations with a result of Y and operands of X.
template <class Y, class... X>
struct Operations {
  template <class... Op>
  static void keep_all() {
    keep(&typeshard::detail::InfoFor<Op, typeshard::Cuda, typeshard::detail::Types<Y>, X...>::value...);
  }
};

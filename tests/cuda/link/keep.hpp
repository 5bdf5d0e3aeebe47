// Keeps a function, and with it the kernels that it launches, without calling it.
#pragma once

template <class... Function>
void keep(Function*... functions) {
  [[maybe_unused]] static void (*volatile kept)();
  for (auto* function : {reinterpret_cast<void (*)()>(functions)...}) kept = function;
}

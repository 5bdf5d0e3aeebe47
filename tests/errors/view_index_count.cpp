// A view of two dimensions is given one index
// A kernel's `Piece` is a view too.
// error: typeshard: v(i, j, ...) takes one index
#include "prelude.hpp"

void example(View<float, LocalShape<4, 8>> y, View<const float, LocalShape<4, 8>> x) {
#ifdef MISTAKE
  for (Index i = 0; i < x.size(); ++i) y(i) = x(i);
#else
  for (Index i = 0; i < x.size(); ++i) y[i] = x[i];
#endif
}

// An einsum's equation does not fit its operands
// error: typeshard: an einsum's equation has a letter for each dimension
// shows: einsum_step
#include "prelude.hpp"

void example(const Floats<Shape<4, 8, 8>, Shard<0>>& a, const Floats<Shape<8, 8>, Replicate>& b) {
#ifdef MISTAKE
  einsum<"ij,jk->ik">(a, b);
#else
  einsum<"...j,jk->...k">(a, b);
#endif
}

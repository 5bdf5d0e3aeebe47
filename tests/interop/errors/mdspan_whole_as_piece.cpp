// An mdspan of the whole tensor is borrowed as each rank's piece
// error: typeshard: the local data is not the size of this rank's piece
// shows: op::borrow<
#include <typeshard/mdspan.hpp>

#include "../../errors/prelude.hpp"

void example(const Line& mesh, std::mdspan<float, std::extents<int, 4, 8>> whole) {
#ifdef MISTAKE
  borrow<Shard<0>>(mesh, Shape<4, 8>{}, from_mdspan<LocalShape>(whole));
#else
  distribute<Shard<0>>(mesh, from_mdspan<Shape>(whole));
#endif
}

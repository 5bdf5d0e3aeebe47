// A mesh is re-factored into another number of ranks
// error: typeshard: the axis sizes do not multiply
// shows: op::refactor
// shows: given<8>
// shows: expected<4>
#include "prelude.hpp"

void example(const Grid& mesh) {
#ifdef MISTAKE
  refactor<ep, tp>(mesh);
#else
  refactor<ep>(mesh);
#endif
}

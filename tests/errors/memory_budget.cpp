// A product cannot be made within its memory budget
// error: typeshard: the product does not fit its memory budget
// shows: given<64>
#include "prelude.hpp"

using Rows = Floats<Shape<512, 512>, Shard<0>>;
#ifdef MISTAKE
const Index panels = matmul_plan<Rows, Rows, Rows, MemoryBudget{64}>.panels();
#else
const Index panels = matmul_plan<Rows, Rows, Rows, MemoryBudget{64 << 10}>.panels();
#endif

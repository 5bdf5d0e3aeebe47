// with_split names an axis of a static size
// error: typeshard: with_split needs an axis whose size is given at launch
// shows: op::with_split<
#include "prelude.hpp"

struct fixed : Axis<"fixed", 2> {};
struct sized_at_launch : Axis<"sized_at_launch"> {};

void example(const Mesh<Cpu, fixed, sized_at_launch>& mesh) {
#ifdef MISTAKE
  with_split<fixed>(mesh, Shares{2, 1});
#else
  with_split<sized_at_launch>(mesh, Shares{2, 1});
#endif
}

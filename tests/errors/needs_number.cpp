// A tensor of structs is saved
// error: typeshard: files and DLPack hold only numbers
// shows: Point
#include <typeshard/checkpoint.hpp>

#include "prelude.hpp"

struct Point {
  float x, y, z;
};

void example(const Line& mesh, SafetensorsWriter& writer) {
#ifdef MISTAKE
  writer.add("points", zeros<Point, Shard<0>>(mesh, Shape<4>{}));
#else
  writer.add("points", zeros<float, Shard<0>>(mesh, Shape<4, 3>{}));
#endif
}

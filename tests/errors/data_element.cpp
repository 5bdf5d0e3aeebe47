// Data of a type that no tensor has
// error: typeshard: a tensor's elements are float, double
// shows: signed char
#include "prelude.hpp"

void example(const Line& mesh, [[maybe_unused]] const signed char* bytes, [[maybe_unused]] const int* words) {
#ifdef MISTAKE
  distribute<Shard<0>>(mesh, View{bytes, Shape<4>{}});
#else
  distribute<Shard<0>>(mesh, View{words, Shape<4>{}});
#endif
}

// Data of a type that no tensor has
// error: typeshard: a tensor's elements are numbers
// shows: Name
#include "prelude.hpp"

struct Name {
  std::string text;
};

void example(const Line& mesh, [[maybe_unused]] const Name* names, [[maybe_unused]] const int* ids) {
#ifdef MISTAKE
  distribute<Shard<0>>(mesh, View{names, Shape<4>{}});
#else
  distribute<Shard<0>>(mesh, View{ids, Shape<4>{}});
#endif
}

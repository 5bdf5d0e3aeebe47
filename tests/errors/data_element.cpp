// Data of a type that no tensor has
// error: typeshard: a tensor's elements are numbers
// shows: Name
#include "prelude.hpp"

struct Name {
  std::string text;
};

void example(const Line& mesh, [[maybe_unused]] std::span<Name> names, [[maybe_unused]] std::span<int> ids) {
#ifdef MISTAKE
  distribute<Shard<0>>(mesh, Shape<4>{}, names);
#else
  distribute<Shard<0>>(mesh, Shape<4>{}, ids);
#endif
}

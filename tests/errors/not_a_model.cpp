// A layer does not list its parameters
// Without that member they would never be trained or saved.
// error: typeshard: this is neither a tensor nor a layer
// shows: Norm
#include <typeshard/train/parameters.hpp>

#include "prelude.hpp"

struct Norm {
  Floats<Shape<4>, Replicate> weight;
};

struct ListedNorm : Norm {
  void parameters(auto& list) const { list.add("weight", weight); }
};

void example(Parameters& list, const ListedNorm& norm) {
#ifdef MISTAKE
  list.add("norm", static_cast<const Norm&>(norm));
#else
  list.add("norm", norm);
#endif
}

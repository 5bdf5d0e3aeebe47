// An axis is launched in place of a mesh
// error: typeshard: launch takes the type of a mesh
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<tp>([](auto mesh) { mesh.rank(); });
#else
  launch<Mesh<Cpu, tp>>([](auto mesh) { mesh.rank(); });
#endif
}

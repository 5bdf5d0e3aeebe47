// A user's program that needs MPI: it gathers a tensor from two processes.
#include <typeshard/mpi.hpp>
#include <vector>

using namespace typeshard;

struct tp : Axis<"tp", 2> {};

int main() {
  mpi::launch<Mesh<Cpu, tp>>([](auto mesh) {
    auto x = tabulate<Shard<0>>(mesh, Shape<3>{}, [](Index i) { return i; });
    if (to_vector(x) != std::vector<Index>{0, 1, 2}) throw Error("the gathered tensor is wrong");
  });
  return 0;
}

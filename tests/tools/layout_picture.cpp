// Writes docs/layout.svg, the tensors of the README's program, to standard output.
#include <iostream>
#include <typeshard/draw.hpp>
#include <typeshard/typeshard.hpp>

using namespace typeshard;

struct tp : Axis<"tp", 3> {};

int main() {
  launch<Mesh<Cpu, tp>>([](auto mesh) {
    auto x = normal<float, Shard<0>>(mesh, Shape<7, 8>{}, Key{1});
    auto up = normal<float, Shard<0>>(mesh, Shape<16, 8>{}, Key{2});
    auto down = normal<float, Shard<1>>(mesh, Shape<8, 16>{}, Key{3});
    auto y = linear(relu(linear(redistribute<tp, Replicate>(x), up)), down);
    auto summed = redistribute<tp, Shard<0>>(y);
    if (mesh.rank() == 0) std::cout << draw_svg({{"x", x}, {"up", up}, {"down", down}, {"y", y}, {"summed", summed}});
  });
  return 0;
}

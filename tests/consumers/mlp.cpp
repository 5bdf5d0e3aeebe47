// A user's program: a tensor-parallel MLP on three threads, checked against plain loops. It prints the version.
#include <cstdio>
#include <typeshard/typeshard.hpp>
#include <vector>

using namespace typeshard;

static_assert(TYPESHARD_VERSION / 10000 == TYPESHARD_VERSION_MAJOR &&
              TYPESHARD_VERSION / 100 % 100 == TYPESHARD_VERSION_MINOR &&
              TYPESHARD_VERSION % 100 == TYPESHARD_VERSION_PATCH);

struct tp : Axis<"tp", 3> {};

// Small integers, so that every sum is exact.
constexpr auto entry = [](Index i, Index j) { return static_cast<float>((3 * i + 5 * j) % 7 - 3); };

std::vector<float> on_one_device() {
  std::vector<float> y;
  for (Index row = 0; row < 7; ++row) {
    for (Index out = 0; out < 4; ++out) {
      y.push_back(0);
      for (Index hidden = 0; hidden < 10; ++hidden) {
        float h = 0;
        for (Index in = 0; in < 8; ++in) h += entry(row, in) * entry(hidden, in);
        if (h > 0) y.back() += h * entry(out, hidden);
      }
    }
  }
  return y;
}

int main() {
  launch<Mesh<Cpu, tp>>([](auto mesh) {
    auto x = tabulate<Shard<0>>(mesh, Shape<7, 8>{}, entry);
    auto up = tabulate<Shard<0>>(mesh, Shape<10, 8>{}, entry);
    auto down = tabulate<Shard<1>>(mesh, Shape<4, 10>{}, entry);
    auto y = linear(relu(linear(redistribute<Replicate>(x), up)), down);
    if (to_vector(y) != on_one_device()) throw Error("the MLP differs from one device's");
  });
  std::printf("%d.%d.%d\n", TYPESHARD_VERSION_MAJOR, TYPESHARD_VERSION_MINOR, TYPESHARD_VERSION_PATCH);
  return 0;
}

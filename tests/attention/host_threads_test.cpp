// Tests that attention and RoPE give the same bits however a rank's threads share them.
#include <cstdint>
#include <tuple>
#include <vector>

#include "support/expect.hpp"
#include "typeshard/transformer.hpp"

namespace {

using namespace typeshard;

struct only : Axis<"only", 1> {};
using One = Mesh<Cpu, only>;

// The results and gradients for a whole sequence, and then the results for two more tokens through a cache.
std::vector<float> everything(const One& mesh, Index batch, Index tokens, Index heads) {
  constexpr Index length = 24;
  const auto inputs = [&](Index count, std::uint64_t seed) {
    const Shape<dyn, dyn, dyn, dyn> keys{batch, count, heads, length};
    return std::tuple(
        normal<float, Replicate>(mesh, Shape<dyn, dyn, dyn, dyn, dyn>{batch, count, heads, 3, length}, Key{seed}),
        normal<float, Replicate>(mesh, keys, Key{seed + 1}), normal<float, Replicate>(mesh, keys, Key{seed + 2}));
  };
  std::vector<float> values;
  const auto keep = [&](const std::vector<float>& more) { values.insert(values.end(), more.begin(), more.end()); };

  auto [q, k, v] = inputs(tokens, 1);
  KvCache<float, One, Replicate> cache(mesh, Shape<dyn, dyn, dyn, dyn>{batch, tokens + 2, heads, length});
  keep(to_vector(attention(q, k, v, cache)));
  const auto [next_q, next_k, next_v] = inputs(2, 4);
  keep(to_vector(attention(next_q, next_k, next_v, cache)));

  q.requires_grad();
  k.requires_grad();
  v.requires_grad();
  const auto rotation = rope_rotation(tabulate<Replicate>(mesh, Shape<dyn>{tokens}, [](Index i) { return i; }), length);
  const auto y = attention(rope(q, rotation), rope(k, rotation), v);
  backward(sum(y * y));
  for (const auto& more : {to_vector(y), to_vector(q.grad()), to_vector(k.grad()), to_vector(v.grad())}) keep(more);
  return values;
}

TEST_CASE("attention and RoPE give the same bits on any number of threads") {
  const auto computed = [](int threads) {
    std::vector<std::vector<float>> cases;
    const auto body = [&](const One& mesh) {
      cases = {everything(mesh, 1, 87, 3), everything(mesh, 2, 45, 1), everything(mesh, 1, 1, 1)};
    };
    launch<One>(body, {.threads = threads});
    return cases;
  };
  const auto alone = computed(1);
  for (const int threads : {2, 7}) {
    CAPTURE(threads);
    const bool is_same = computed(threads) == alone;
    CHECK(is_same);
  }
}

}  // namespace

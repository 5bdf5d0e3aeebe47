// What surrounds the fragments of docs/attention.md, for tests/tools/docs.py.
#include <typeshard/transformer.hpp>
#include <vector>

struct cp : Axis<"cp", 2> {};
struct tp : Axis<"tp", 2> {};
using Grid = Mesh<Cpu, cp, tp>;
constexpr Index head_dim = 64;
template <class Tokens>
using Queries = Tensor<float, Shape<1, dyn, 3, 2, head_dim>, Grid, Tokens, Shard<2>>;
template <class Tokens>
using Keys = Tensor<float, Shape<1, dyn, 3, head_dim>, Grid, Tokens, Shard<2>>;

void prompt(const Queries<Replicate>& q, const Keys<Replicate>& k, const Keys<Replicate>& v,
            const TensorOn<Index, Shape<dyn>, Grid>& positions) {
  // snippet: const auto rotation = rope_rotation(positions, head_dim, {
}

void masked(const Grid& mesh, const Queries<Replicate>& q, const Keys<Replicate>& k, const Keys<Replicate>& v,
            const TensorOn<float, Shape<3, 2, dyn>, Grid>& bias, Key key, Index step) {
  // snippet: const AttentionMask padded(
}

void serve(const Grid& mesh, const Queries<Replicate>& q, const Keys<Replicate>& k, const Keys<Replicate>& v,
           Index earlier, Index i) {
  // snippet: PagedKvCache<
}

void decode(const Grid& mesh, const Queries<Replicate>& q, const Keys<Replicate>& k, const Keys<Replicate>& v,
            Index capacity) {
  // snippet: KvCache<
}

void ring(const Grid& mesh, const Queries<Shard<1>>& q, const Keys<Shard<1>>& k, const Keys<Shard<1>>& v, Index tokens,
          const std::vector<Index>& text) {
  // snippet: const std::vector<Index> order
}

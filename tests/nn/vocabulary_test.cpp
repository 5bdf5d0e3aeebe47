// The layers at a model's two ends, and the choice of tokens, with the vocabulary split.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <type_traits>
#include <vector>

#include "support/gradients.hpp"
#include "typeshard/transformer.hpp"

namespace {

using namespace typeshard;
using support::Dense, support::Denses, support::Plane, support::R, support::S0, support::S1, support::tp;

using Logits = support::Matrix<S0, S1>;
using Tokens = std::vector<Index>;

Logits rows_of(const Plane& mesh, Index rows, const std::vector<float>& row) {
  return tabulate<S0, S1>(mesh, Shape<dyn, dyn>{rows, std::ssize(row)},
                          [&](Index /*row*/, Index token) { return row[static_cast<std::size_t>(token)]; });
}

// Tied to a table that every rank holds whole, a split head would give logits twice as wide.
using Head = ColumnParallelLinear<float, dyn, dyn, Plane, tp>;
static_assert(std::is_constructible_v<Head, support::Matrix<R, S0>> &&
              !std::is_constructible_v<Head, support::Matrix<R, R>>);

}  // namespace

TEST_CASE("an embedding, norms and the tied head have the unsharded loss and gradients") {
  support::on_planes_and_views([](const Plane& mesh) {
    const Dense ids{{4}, {4, 0, 2, 4}};
    const Dense targets{{4}, {1, 4, 3, 0}};
    const auto library = [&](const support::Matrix<R, S0>& table, const support::Vector<R, R>& scale) {
      const VocabParallelEmbedding<float, dyn, dyn, Plane, tp, S0> embed(table);
      RmsNorm<float, dyn, Plane> last(mesh, Shape<dyn>{3}, 0.1);
      last.weight = scale;
      const LayerNorm<float, dyn, Plane> first(mesh, Shape<dyn>{3}, 0.2);
      const auto x = last(first(embed(support::place<support::Vector<S0, R, Index>>(mesh, ids))));
      return cross_entropy(embed.tied_head()(x), support::place<support::Vector<S0, R, Index>>(mesh, targets));
    };
    const auto unsharded = [&](const Denses& in) {
      const Dense ones{{3}, {1, 1, 1}};
      const Dense zeros{{3}, {0, 0, 0}};
      const Dense x =
          reference::rms_norm(reference::layer_norm(reference::embedding(in[0], ids), ones, zeros, 0.2), in[1], 0.1);
      return reference::cross_entropy(reference::linear(x, in[0]), targets);
    };
    support::check_gradients<support::Matrix<R, S0>, support::Vector<R, R>>(
        mesh, {support::smooth({5, 3}, 1), support::smooth({3}, 2)}, library, unsharded, 1e-4);
  });
}

TEST_CASE("the padding row gets no gradient from being looked up") {
  support::on_planes([](const Plane& mesh) {
    VocabParallelEmbedding<float, dyn, dyn, Plane, tp> embed(mesh, Shape<dyn, dyn>{5, 2}, Key{1});
    embed.padding = 3;
    embed.weight.requires_grad();
    backward(sum(embed(support::place<support::Vector<S0, R, Index>>(mesh, {{4}, {3, 2, 4, 2}}))));
    CHECK(to_vector(embed.weight.grad()) == std::vector<float>{0, 0, 0, 0, 2, 2, 0, 0, 1, 1});
  });
}

TEST_CASE("each way of sampling has its distribution, and the same tokens on any mesh") {
  struct Case {
    SamplingOptions options;
    std::vector<double> odds;
  };
  support::on_planes_and_views([](const Plane& mesh) {
    constexpr Index draws = 1500;
    std::vector<float> row{2, 8, 1, 0, 5};
    for (float& odds : row) odds = std::log(odds);
    const Logits logits = rows_of(mesh, draws, row);
    const auto whole = redistribute<R, R>(logits);
    const Case cases[] = {{{}, {0, 1, 0, 0, 0}},
                          {{.temperature = 1}, {2, 8, 1, 0, 5}},
                          {{.temperature = 0.5, .top_k = 9}, {4, 64, 1, 0, 25}},
                          {{.temperature = 1, .top_k = 3}, {2, 8, 0, 0, 5}},
                          {{.temperature = 1, .top_p = 0.82}, {2, 8, 0, 0, 5}},
                          {{.temperature = 1, .top_k = 3, .top_p = 0.82}, {0, 8, 0, 0, 5}},
                          {{.temperature = 1, .top_p = 0}, {0, 1, 0, 0, 0}}};
    for (const Case& each : cases) {
      const Tokens tokens = sample(logits, each.options, Key{7});
      CHECK(tokens == sample(whole, each.options, Key{7}));
      double total = 0;
      for (const double odds : each.odds) total += odds;
      for (std::size_t token = 0; token < row.size(); ++token) {
        const double p = each.odds[token] / total;
        const auto count = double(std::ranges::count(tokens, Index(token)));
        CHECK(std::abs(count - p * draws) <= 4 * std::sqrt(draws * p * (1 - p)));
      }
    }
    CHECK(sample(logits, {.temperature = 1}, Key{7}) != sample(logits, {.temperature = 1}, Key{8}));
  });
}

TEST_CASE("greedy, temperature and top-k sampling exchange only their candidates") {
  support::on_mesh<Plane>({1, 4}, [](const Plane& mesh) {
    const Logits logits = rows_of(mesh, 1, std::vector<float>(1001, 0.5F));
    support::Expect expect(mesh);
    CHECK(sample(logits) == Tokens{0});
    expect.spent(support::gathered(4, 16));
    sample(logits, {.temperature = 1});
    expect.spent(support::gathered(4, 16));
    // The last rank's own fifth and sixth tie, but far below the five that are kept.
    std::vector<float> row(1001, 0.5F);
    std::fill_n(row.begin(), 5, 2.0F);
    CHECK(sample(rows_of(mesh, 1, row), {.temperature = 1, .top_k = 5, .top_p = 0.9})[0] < 5);
    expect.spent(support::gathered(4, Index{5} * 16));
    // Masked tokens are no ties.
    std::fill(row.begin() + 2, row.end(), -std::numeric_limits<float>::infinity());
    CHECK(sample(rows_of(mesh, 1, row), {.temperature = 1, .top_k = 5})[0] < 2);
    expect.spent(support::gathered(4, Index{5} * 16));
  });
}

TEST_CASE("top-k keeps the tokens that tie with the k-th, wherever they lie") {
  struct Case {
    std::vector<float> row;
    SamplingOptions options;
    Tokens drawn;
  };
  support::on_planes_and_views([](const Plane& mesh) {
    const Case cases[] = {{{1, 2, 2, 2, 3}, {.temperature = 1, .top_k = 2}, {1, 2, 3, 4}},
                          {{2, 2, 2, 2, 0, 0, 0, 2}, {.temperature = 1, .top_k = 1}, {0, 1, 2, 3, 7}},
                          // The ties count towards the total: without them, the last token alone would be 73%.
                          {{1, 2, 2, 2, 3}, {.temperature = 1, .top_k = 2, .top_p = 0.7}, {1, 2, 4}}};
    for (const Case& each : cases) {
      const Logits logits = rows_of(mesh, 150, each.row);
      const Tokens tokens = sample(logits, each.options, Key{3});
      CHECK(tokens == sample(redistribute<R, R>(logits), each.options, Key{3}));
      Tokens drawn;
      for (Index token = 0; token < std::ssize(each.row); ++token) {
        if (std::ranges::count(tokens, token) > 0) drawn.push_back(token);
      }
      CHECK(drawn == each.drawn);
    }
  });
}

TEST_CASE("a repetition penalty applies once to each earlier token, and odd logits give a token all the same") {
  support::on_planes([](const Plane& mesh) {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    const std::vector<Tokens> earlier{{}, {4, 4}, {4, 1}};
    CHECK(sample(rows_of(mesh, 3, {2, 3, -1, 0, 7}), {.repetition_penalty = 2}, Key{0}, earlier) == Tokens{4, 4, 4});
    CHECK(sample(rows_of(mesh, 3, {2, 3, -1, 0, 7}), {.repetition_penalty = 4}, Key{0}, earlier) == Tokens{4, 1, 0});
    CHECK(sample(rows_of(mesh, 3, {-5, -3, -9, -9, -2}), {.repetition_penalty = 2}, Key{0}, earlier) ==
          Tokens{4, 1, 4});
    for (const double top_p : {1.0, 0.5}) {
      CHECK(sample(rows_of(mesh, 1, {0, infinity, std::nanf("")}), {.temperature = 1, .top_p = top_p}) == Tokens{2});
      CHECK(sample(rows_of(mesh, 1, {-infinity, -infinity}), {.temperature = 1, .top_p = top_p}) == Tokens{0});
    }

    support::Expect expect(mesh);
    const Logits logits = rows_of(mesh, 2, {1, 2});
    expect.refusal([&] { sample(logits, {.temperature = -1}); }, {"temperature"});
    expect.refusal([&] { sample(logits, {.top_k = -1}); }, {"top_k"});
    expect.refusal([&] { sample(logits, {.top_p = 1.5}); }, {"top_p"});
    expect.refusal([&] { sample(logits, {.repetition_penalty = 2}); }, {"earlier tokens"});
    expect.refusal([&] { sample(rows_of(mesh, 1, {})); }, {"no elements"});
  });
}

// Tests the paged KV cache on ragged batches, against attention over each sequence alone.
#include <map>
#include <optional>
#include <vector>

#include "attention/reference.hpp"
#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

using Q = Queries<R, R, S2>;
using K = Keys<R, R, S2>;
using Cache = PagedKvCache<float, Cube, On<tp, S2>>;

// Serves steps of numbered tokens, and remembers each sequence's.
struct Server {
  Cube mesh;
  Index window;
  Cache cache{mesh,
              Shape<dyn, dyn>{3, 4},
              {.layers = 2, .capacity = 200, .max_sequences = 4, .window_left = window, .value_dim = 5}};
  std::map<Index, Indices> texts{};
  Index next_token = 0;

  // `stream` tells q, k and v apart, and the layers.
  static Dense vectors(const Indices& tokens, Indices shape, Index stream) {
    shape.insert(shape.begin(), {1, ref::length_of(tokens)});
    return ref::generate(shape, [&](const Indices& i) {
      return double(ref::scrambled(item(tokens, i[1]) * 6 + stream, i[2] * 100 + i[3] * 10 + i.back(), 17) - 8) / 8;
    });
  }
  static Dense q_of(const Indices& tokens, Index layer) { return vectors(tokens, {3, 2, 4}, 3 * layer); }
  static Dense k_of(const Indices& tokens, Index layer) { return vectors(tokens, {3, 4}, 3 * layer + 1); }
  static Dense v_of(const Indices& tokens, Index layer) { return vectors(tokens, {3, 5}, 3 * layer + 2); }

  // Returns the step's tokens.
  Indices schedule(const std::vector<NewTokens>& batch) {
    Indices tokens, positions;
    for (const auto& [sequence, count] : batch) {
      for (Index i = 0; i < count; ++i) {
        positions.push_back(ref::length_of(texts[sequence]));
        tokens.push_back(texts[sequence].emplace_back(next_token++));
      }
    }
    CHECK(cache.schedule(batch) == positions);
    return tokens;
  }

  Values expected(const std::vector<NewTokens>& batch, Index layer) {
    Values all;
    for (const auto& [sequence, count] : batch) {
      const Indices& text = texts[sequence];
      const auto is_visible = [&, first = ref::length_of(text) - count](Index /*row*/, Index query, Index key) {
        return key <= first + query && (window < 0 || first + query - key <= window);
      };
      const ref::Attention alone({1, count, 3, 2, 4, 5}, {}, q_of({text.end() - count, text.end()}, layer),
                                 k_of(text, layer), v_of(text, layer), {is_visible});
      all.insert(all.end(), alone.y.values.begin(), alone.y.values.end());
    }
    return all;
  }

  Q attend(const Indices& tokens, Index layer) {
    return attention(place<Q>(mesh, q_of(tokens, layer)), place<K>(mesh, k_of(tokens, layer)),
                     place<K>(mesh, v_of(tokens, layer)), cache.layer(layer), {.window_left = window});
  }

  void step(const std::vector<NewTokens>& batch) {
    const Indices tokens = schedule(batch);
    for (const Index layer : {0, 1}) expect_close(values_of(attend(tokens, layer)), expected(batch, layer), 1e-5);
  }
};

TEST_CASE("sequences join, fork, are cut and leave, in steps that mix prompts and single tokens") {
  for (const Index ranks : {1, 2, 4}) {
    on_mesh<Cube>({1, 1, ranks}, [&](Cube mesh) {
      Server server{mesh, ranks == 2 ? 20 : -1};
      Cache& cache = server.cache;
      const Index a = cache.add_sequence(), b = cache.add_sequence();
      server.step({{a, 70}, {b, 1}});
      const Index fork = cache.fork(a), c = cache.add_sequence();
      server.texts[fork] = server.texts[a];
      server.step({{fork, 1}, {b, 1}, {c, 32}, {a, 3}});
      server.step({{a, 1}, {c, 1}, {fork, 1}});
      cache.remove(a);
      cache.truncate(fork, 69);
      server.texts[fork].resize(69);
      server.step({{b, 5}, {fork, 70}});
      server.step({{fork, 1}, {b, 1}});
      server.step({});
      CHECK(cache.length(fork) == 140);
    });
  }
}

TEST_CASE("memory is taken only for the pages that are held, and shared by forks") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    for (const Index window : {-1, 10}) {
      Server server{mesh, window};
      const Index before = mesh.memory().bytes_in_use;
      const auto pages = [&] { return (mesh.memory().bytes_in_use - before) / (Index{2} * 3 * 32 * (4 + 5) * 4); };
      const Index a = server.cache.add_sequence();
      server.step({{a, 100}});
      const Index b = server.cache.fork(a);
      CHECK(pages() == 4);
      server.texts[b] = server.texts[a];
      server.step({{a, 1}, {b, 1}});
      CHECK(pages() == (window < 0 ? 5 : 3));
      if (window >= 0) CHECK(mentions(error_of([&] { server.cache.truncate(a, 40); }), "left them behind"));
      server.cache.remove(a);
      server.cache.truncate(b, 0);
      CHECK(mesh.memory().bytes_in_use == before);
    }
  });
}

TEST_CASE("a paged cache refuses what would read tokens that it lacks") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    Server server{mesh, 8};
    Cache& cache = server.cache;
    const Index a = cache.add_sequence();
    CHECK(mentions(error_of([&] { cache.schedule({{a, 201}}); }), "capacity of 200"));
    CHECK(mentions(error_of([&] { cache.schedule({{a, 1}, {a, 1}}); }), "twice"));
    CHECK(mentions(error_of([&] { cache.schedule({{a, 1}, {7, 1}}); }), "no sequence 7"));
    CHECK(mentions(error_of([&] { cache.schedule(std::vector<NewTokens>(5)); }), "max_sequences"));
    CHECK(cache.length(a) == 0);
    const Indices tokens = server.schedule({{a, 2}});
    CHECK(mentions(error_of([&] { server.attend({1, 2, 3}, 0); }), "scheduled with 2 tokens"));
    CHECK(mentions(error_of([&] { server.attend(tokens, 2); }), "no layer 2"));
    server.attend(tokens, 0);
    CHECK(mentions(error_of([&] { server.attend(tokens, 0); }), "call schedule before each"));
    server.window = -1;
    CHECK(mentions(error_of([&] { server.attend(tokens, 1); }), "keeps a window of 8"));
    CHECK(mentions(error_of([&] { cache.schedule({{a, 1}}); }), "truncate it to 0 tokens"));
    CHECK(mentions(error_of([&] { Cache(mesh, Shape<dyn, dyn>{1, 1}, {.layers = 0}); }), "layers"));
    CHECK(mentions(error_of([] { Cache().add_sequence(); }), "empty"));
  });
}

TEST_CASE("truncate undoes a step whose window has just left a page") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    Server server{mesh, 0};
    const Index a = server.cache.add_sequence();
    server.step({{a, 32}});
    server.cache.schedule({{a, 1}});
    server.cache.truncate(a, 32);
    server.step({{a, 2}});
  });
}

#ifdef TYPESHARD_TEST_CUDA
TEST_CASE("one graph serves every decoding step, as sequences grow past their pages, and leave") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    Server server{mesh, -1};
    const Index a = server.cache.add_sequence(), b = server.cache.add_sequence();
    server.step({{a, 126}, {b, 2}});
    auto q = place<Q>(mesh, Server::q_of({0, 0}, 0));
    auto k = place<K>(mesh, Server::k_of({0, 0}, 0)), v = place<K>(mesh, Server::v_of({0, 0}, 0));
    q.mutable_local(), k.mutable_local(), v.mutable_local();
    Q y;
    std::optional<CudaGraph> graph;
    for (const std::vector<NewTokens>& batch :
         std::vector<std::vector<NewTokens>>{{{a}, {b}}, {{b}, {a}}, {{a}, {b}}, {{a, 1}}}) {
      Indices tokens = server.schedule(batch);
      tokens.resize(2);
      redistribute_into(q, place<Q>(mesh, Server::q_of(tokens, 0)));
      redistribute_into(k, place<K>(mesh, Server::k_of(tokens, 0)));
      redistribute_into(v, place<K>(mesh, Server::v_of(tokens, 0)));
      if (!graph) graph.emplace(mesh, [&] { y = attention(q, k, v, server.cache.layer(0)); });
      graph->replay();
      Values expected = server.expected(batch, 0);
      expected.resize(std::size_t{2} * 3 * 2 * 5);
      expect_close(values_of(y), expected, 1e-5);
    }
  });
}
#endif

}  // namespace

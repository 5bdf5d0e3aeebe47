// Every triple of placements gives one device's product with the least bytes; and plans say what will happen.
#include <algorithm>
#include <map>
#include <string>
#include <typeshard/draw.hpp>
#include <typeshard/dry_run.hpp>
#include <vector>

#include "support/planned.hpp"

namespace {

using namespace typeshard;
using namespace support;
using oracle::Numbers;
using oracle::Spots;

// The least that the busiest rank can receive for a [m, k] by b [k, n], from lists of elements. The bytes of a move
// with pending sums are those that a real redistribution of it counted.
class ByteOracle {
 public:
  ByteOracle(Numbers mesh, const ProductCase& given)
      : mesh_(std::move(mesh)), shapes_{given.inputs[0].shape, given.inputs[1].shape, given.result.shape} {}

  template <class M>
  Index least(const Spots (&given)[3]) {
    Index best = -1;
    // A layout of the [m, k, n] multiplications, of which each rank makes its own.
    for (const Spots& work : oracle::all_layouts(3, static_cast<int>(mesh_.size()))) {
      bool repeats = false;
      for (std::size_t a = 0; a < mesh_.size(); ++a) {
        const bool is_replicated = given[0][a].kind == 'R' && given[1][a].kind == 'R' && given[2][a].kind == 'R';
        repeats = repeats || (work[a].kind == 'R' && !is_replicated);
      }
      if (repeats) continue;
      const Numbers& left = received<M>(0, given[0], projected(work, 0, 1, 'R'));
      const Numbers& right = received<M>(1, given[1], projected(work, 1, 2, 'R'));
      const Numbers& result = received<M>(2, projected(work, 0, 2, '+'), given[2]);
      Index busiest = 0;
      for (std::size_t rank = 0; rank < left.size(); ++rank) {
        busiest = std::max(busiest, left[rank] + right[rank] + result[rank]);
      }
      best = best < 0 ? busiest : std::min(best, busiest);
    }
    return best;
  }

 private:
  static Spots projected(Spots work, int rows, int columns, char otherwise) {
    for (oracle::Spot& spot : work) {
      if (spot.kind != 'S') continue;
      spot = spot.dim == rows || spot.dim == columns ? oracle::Spot{'S', spot.dim == rows ? 0 : 1, spot.depth}
                                                     : oracle::Spot{otherwise};
    }
    return work;
  }

  template <class M>
  const Numbers& received(std::size_t t, const Spots& from, const Spots& to) {
    const std::string names = oracle::name(from) + oracle::name(to);
    Numbers& bytes = known_[t][names];
    if (!bytes.empty()) return bytes;
    bytes.resize(static_cast<std::size_t>(reference::count_of(mesh_)));
    if (names.find('+') == std::string::npos) {
      for (Index rank = 0; rank < std::ssize(bytes); ++rank) {
        item(bytes, rank) =
            4 * oracle::missing(oracle::held(shapes_[t], mesh_, to, rank), oracle::held(shapes_[t], mesh_, from, rank));
      }
      return bytes;
    }
    for (Index rank = 0; rank < std::ssize(bytes); ++rank) {
      dry_run<M>(mesh_, rank, [&](const M& typed) {
        const detail::DeviceMesh& mesh = device_mesh_of(typed);
        const detail::CallSite site{"a test", SourceLocation{}};
        const detail::Array x = allocate(mesh, layout_for(mesh, DType::f32, shapes_[t], from), site);
        move_to(*x, {mesh, layout_for(mesh, DType::f32, shapes_[t], to)}, site);
        item(bytes, rank) = typed.traffic().bytes_received;
      });
    }
    return bytes;
  }

  Numbers mesh_;
  std::vector<Indices> shapes_;
  std::map<std::string, Numbers> known_[3];
};

// Tries every `step`-th triple.
template <class... Axes>
void check_triples(const Numbers& sizes, Index m, Index k, Index n, std::size_t step = 1) {
  const ProductCase given(false, {{m, k}, {k, n}});
  const std::vector<Spots> all = oracle::all_layouts(2, sizeof...(Axes), '+');
  const std::size_t count = all.size();
  const auto at = [&](std::size_t triple, std::size_t place) { return all[triple / place % count]; };
  std::vector<std::vector<ProductOutcome>> outcomes(static_cast<std::size_t>(reference::count_of(sizes)));
  launch<Mesh<Cpu, Axes...>>(sizes, [&](const Mesh<Cpu, Axes...>& mesh) {
    for (std::size_t i = 0; i < count * count * count; i += step) {
      device_mesh_of(mesh).rank().force_chunk_size({i / step % 3 == 0 ? 1 : 0, 1});
      item(outcomes, mesh.rank())
          .push_back(try_product<float, op::matmul>(device_mesh_of(mesh), given, {at(i, 1), at(i, count)},
                                                    at(i, count * count), at(i * 7 + i / count, 1)));
    }
  });
  ByteOracle bytes(sizes, given);
  std::string problems;
  for (std::size_t i = 0; i < count * count * count && problems.size() < 2000; i += step) {
    Index busiest = 0;
    for (const std::vector<ProductOutcome>& of_rank : outcomes) {
      busiest = std::max(busiest, of_rank[i / step].traffic.bytes_received);
      problems += of_rank[i / step].problem;
    }
    const Spots triple[] = {at(i, 1), at(i, count), at(i, count * count)};
    if (const Index least = bytes.least<Mesh<Dry, Axes...>>(triple); busiest != least) {
      problems += detail::join({oracle::name(triple[0]), "x ", oracle::name(triple[1]), "-> ", oracle::name(triple[2]),
                                "took ", busiest, " bytes, not ", least, "\n"});
    }
  }
  CHECK(problems == "");
}

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__OPTIMIZE__)
constexpr std::size_t thinning = 23;
#else
constexpr std::size_t thinning = 1;
#endif

TEST_CASE("every triple of placements gives one device's product and gradients, with the least bytes") {
  for (const Index ranks : {1, 2, 3, 5}) {
    check_triples<tp>({ranks}, 7, 4, 5);
    check_triples<tp>({ranks}, 1, 9, 13);
    check_triples<tp>({ranks}, 11, 2, 1);
  }
  check_triples<tp>({3}, 0, 4, 2);
  check_triples<tp>({3}, 4, 0, 2);
  check_triples<dp, tp>({2, 2}, 5, 3, 7, thinning);
  check_triples<dp, tp>({3, 2}, 2, 11, 4, 7 * thinning);
  check_triples<dp, cp, tp>({2, 2, 2}, 5, 6, 9, 4099 * thinning);
}

struct row : Axis<"row", 2> {};
struct column : Axis<"column", 2> {};
struct layer : Axis<"layer", 2> {};
struct four : Axis<"tp", 4> {};

template <Index Rows, Index Columns, class P>
using OnFour = Tensor<float, Shape<Rows, Columns>, Mesh<Cpu, four>, P>;

// One token moves, and 4096 tokens make the weight move instead.
constexpr auto decoding = linear_plan<OnFour<4, 256, S0>, OnFour<512, 256, S0>, OnFour<4, 512, S0>>;
constexpr auto prompt = linear_plan<OnFour<4096, 256, S0>, OnFour<512, 256, S0>, OnFour<4096, 512, S0>>;
static_assert(decoding.right().collectives() == 0 && decoding.result().collective(0) == Collective::all_to_all);
static_assert(prompt.left().collectives() == 0 && prompt.right().collective(0) == Collective::all_gather);
static_assert(prompt.max_bytes_received() == Index{384} * 256 * 4 && prompt.flops(3) == 2.0 * 1024 * 256 * 512);
static_assert(prompt.max_peak_bytes() == Index{4} * (1024 * 256 + 128 * 256 + 1024 * 512 + 512 * 256));

// On a grid, C stays where it is, as in SUMMA; a budget divides the contracted dimension, at no cost in bytes.
using Blocks = Tensor<double, Shape<64, 64>, Mesh<Cpu, row, column>, S0, S1>;
constexpr auto whole = matmul_plan<Blocks, Blocks, Blocks>;
constexpr auto summa = matmul_plan<Blocks, Blocks, Blocks, MemoryBudget{16384}>;
static_assert(whole.result().collectives() == 0 && whole.max_bytes_received() == Index{2} * 32 * 32 * 8);
static_assert(summa.panels() == 8 && summa.max_bytes_received() == whole.max_bytes_received());
static_assert(summa.max_peak_bytes() <= 3 * 32 * 32 * 8 + 16384);

// A 3-D product, with a batch: the search takes many constant expressions.
template <class... P>
using OnCube = Tensor<float, Shape<6, 32, 32>, Mesh<Cpu, row, column, layer>, P...>;
static_assert(matmul_plan<OnCube<S1, R, S2>, OnCube<R, S2, S1>, OnCube<S1, S2, P>>.max_bytes_received() == 0);

TEST_CASE("a product's plan prints and draws") {
  CHECK(to_string(summa) ==
        "row splits the rows, column splits the columns, in 8 panels\n"
        "  left: double[64, 64] (row: Shard<0>, column: Shard<1>) -> (row: Shard<0>, column: Replicate): all_gather "
        "over column\n"
        "  right: double[64, 64] (row: Shard<0>, column: Shard<1>) -> (row: Replicate, column: Shard<1>): all_gather "
        "over row\n"
        "  result: double[64, 64] (row: Shard<0>, column: Shard<1>) -> (row: Shard<0>, column: Shard<1>): no "
        "communication\n"
        "  a rank receives at most 16384 bytes, holds at most 40960, and makes at most 131072 FLOPs");
  const std::string drawing = draw_text(prompt);
  CHECK(mentions(drawing, "tp splits the"));
  CHECK(mentions(drawing, "right, before"));
  CHECK(mentions(drawing, "all_gather over tp"));
  CHECK(mentions(draw_svg(prompt), "result, after"));
}

TEST_CASE("a dry run costs what the plan says, within any budget") {
  using Grid = Mesh<Dry, dp, tp>;
  using Tiles = Tensor<float, Shape<dyn, dyn>, Grid, S0, S1>;
  using Terms = Tensor<float, Shape<dyn, dyn>, Grid, P, S0>;
  const auto check = [&]<class A>(A* /*type*/, Index budget, Index rank) {
    dry_run<Grid>({3, 4}, rank, [&](const Grid& mesh) {
      const A a = redistribute<std::conditional_t<std::same_as<A, Tiles>, S0, P>,
                               std::conditional_t<std::same_as<A, Tiles>, S1, S0>>(
          zeros<float, S0, S1>(mesh, Shape<dyn, dyn>{1000, 3001}));
      const Tiles b = zeros<float, S0, S1>(mesh, Shape<dyn, dyn>{3001, 777});
      const ProductPlan planned = matmul_plan<A, Tiles, Tiles>(mesh, a.shape(), b.shape(), {budget});
      restart_dry_report(mesh);
      const Index before = mesh.traffic().bytes_received;
      const Tiles c = matmul_to<S0, S1>(a, b, {budget});
      const DryReport report = dry_report(mesh);
      CHECK(mesh.traffic().bytes_received - before == planned.bytes_received(rank));
      CHECK(report.flops == planned.flops(rank));
      CHECK(report.peak.activations <= planned.peak_bytes(rank));
      const Index pieces = array_of(a)->bytes() + array_of(b)->bytes() + array_of(c)->bytes();
      CHECK(planned.peak_bytes(rank) - pieces <= budget);
      CHECK(planned.peak_bytes(rank) <= planned.max_peak_bytes());
    });
  };
  for (const Index budget : {MemoryBudget().bytes, Index{3'000'000}, Index{200'000}}) {
    for (const Index rank : {0, 11}) {
      check(static_cast<Tiles*>(nullptr), budget, rank);
      check(static_cast<Terms*>(nullptr), budget, rank);
    }
  }
}

TEST_CASE("a budget holds in the backward pass, with 16 bits and an operand that broadcasts") {
  using Ranks = Mesh<Dry, tp>;
  constexpr Index budget = 256 << 10;
  const auto check = [](const Ranks& mesh) {
    const auto a = zeros<bf16, S0>(mesh, Shape<dyn, dyn>{960, 256}).requires_grad();
    const auto b = zeros<bf16, S0>(mesh, Shape<dyn, dyn, dyn>{16, 256, 30}).requires_grad();
    const auto c = matmul_to<S0>(a, b, {budget});
    backward(c, c);
    CHECK(dry_report(mesh).peak.total() - dry_report(mesh).peak.workspace <= mesh.memory().bytes_in_use + budget);
  };
  dry_run<Ranks>(2, 0, check, {.is_gpu = false});
}

TEST_CASE("a dry run counts what a layer's chunks hide, between hosts and on GPUs") {
  using Ranks = Mesh<Dry, tp>;
  const auto traffic_on = [](const Hardware& hardware) {
    return dry_run<Ranks>(
               2, 0,
               [](const Ranks& mesh) {
                 const SwiGluMlp<float, dyn, dyn, Ranks, tp> block(mesh, Shape<dyn, dyn>{2048, 8192}, WithBias::no);
                 block.gate_up.requires_grad();
                 block.down.weight.requires_grad();
                 const auto x = zeros<float, S0>(mesh, Shape<dyn, dyn>{8192, 2048}).requires_grad();
                 backward(block(x), x);
               },
               hardware)
        .over("tp");
  };
  Hardware cores{.is_gpu = false, .flops_per_second = 1e11, .between_hosts = {5e7, 1e-5}};
  const AxisTraffic shared = traffic_on(cores);
  CHECK(shared.exposed_seconds == doctest::Approx(shared.seconds));
  cores.ranks_per_host = 1;
  for (const AxisTraffic& linked : {traffic_on(cores), traffic_on({.flops_per_second = 200e12})}) {
    CHECK(linked.collectives == shared.collectives);
    CHECK(linked.bytes_received == shared.bytes_received);
    CHECK(linked.exposed_seconds < 0.05 * linked.seconds);
  }
}

}  // namespace

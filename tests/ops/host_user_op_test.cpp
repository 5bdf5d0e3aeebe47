// What operations cost in a dry run: a user's own, and a gradient in 16 bits.
#include <doctest/doctest.h>

#include "support/log_sum_exp.hpp"
#include "support/ranks.hpp"
#include "typeshard/dry_run.hpp"

namespace {

using namespace typeshard;
using support::tp;

using DryLine = Mesh<Dry, tp>;

// On this machine, a kernel takes a second for each byte that it reads or writes.
const Hardware counts_bytes{.memory_bytes_per_second = 1, .kernel_latency = 0};

constexpr Index rows = 64;
constexpr Index columns = 1024;
constexpr double elements = rows * columns / 4.0;

TEST_CASE("a dry run counts the bytes and collectives of a user's operation") {
  const auto run = [](const DryLine& mesh) {
    const auto x = zeros<bf16, Shard<1>>(mesh, Shape<rows, columns>{}).requires_grad();
    const auto dy = zeros<bf16, Replicate>(mesh, Shape<rows>{});
    restart_dry_report(mesh);
    const auto y = apply_op(support::LogSumExp{}, x);
    // Two passes over x, and a few numbers for each row.
    CHECK(dry_report(mesh).compute_seconds == doctest::Approx(2 * 2 * elements).epsilon(0.05));
    CHECK(dry_report(mesh).over("tp").collectives == 2);

    restart_dry_report(mesh);
    backward(y, dy);
    // It reads x and writes dx. The three inputs that broadcast may be counted at x's size.
    CHECK(dry_report(mesh).compute_seconds >= (2 + 2) * elements);
    CHECK(dry_report(mesh).compute_seconds <= (2 + 2 + 2 + 4 + 4) * elements);
    CHECK(dry_report(mesh).traffic.empty());
  };
  dry_run<DryLine>({4}, 0, run, counts_bytes);
}

TEST_CASE("the backward of a bf16 silu moves 6 bytes an element") {
  const auto run = [](const DryLine& mesh) {
    const auto x = zeros<bf16, Shard<1>>(mesh, Shape<rows, columns>{}).requires_grad();
    const auto dy = zeros<bf16, Shard<1>>(mesh, Shape<rows, columns>{});
    const auto y = silu(x);
    restart_dry_report(mesh);
    backward(y, dy);
    CHECK(dry_report(mesh).compute_seconds == doctest::Approx(6 * elements));
  };
  dry_run<DryLine>({4}, 0, run, counts_bytes);
}

}  // namespace

// Measures what a call costs besides its work: the smallest collective, checks included, against a bare handshake.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "timing.hpp"

using namespace typeshard;

namespace {

struct tp : Axis<"tp", 2> {};
using Pair = Mesh<Cpu, tp>;

// The least that an all-gather from peers' buffers takes: say that ours is ready, read theirs, and say that we have.
struct Mailbox {
  alignas(128) std::atomic<std::int64_t> ready{0};
  alignas(128) std::atomic<std::int64_t> done{0};
  alignas(128) float value = 1;
};

void await(const std::atomic<std::int64_t>& counter, std::int64_t round) {
  while (counter.load() < round) detail::relax_processor();
}

}  // namespace

int main() {
  Mailbox boxes[2];
  launch<Pair>([&](const Pair& mesh) {
    Mailbox& own = boxes[mesh.rank()];
    Mailbox& peer = boxes[1 - mesh.rank()];
    const auto x = zeros<float, Shard<0>>(mesh, Shape<2>{});
    const auto out = zeros<float, Replicate>(mesh, Shape<2>{});
    const auto a = zeros<float, Shard<0>>(mesh, Shape<8, 8>{});
    std::int64_t round = 0;
    volatile float received = 0;

    const bench::Work bare = [&] {
      own.ready.store(++round);
      await(peer.ready, round);
      received = peer.value;
      own.done.store(round);
      await(peer.done, round);
    };
    const bench::Work checked = [&] { redistribute_into(out, x); };
    // The part of that call in which ranks are compared, and absent or failed ones noticed.
    const detail::Node& from = *array_of(x);
    const detail::Node& to = *array_of(out);
    const detail::Schedule schedule(from.mesh, from.layout, to.mesh, to.layout);
    const detail::Transfer& transfer = schedule.stage(0).transfer;
    const detail::Call call{&transfer, from.data,          to.data,
                            nullptr,   transfer.signature, {"overhead", detail::Where::here()}};
    const bench::Work transport = [&] { from.rank().transport().start(call, detail::Overlap::none); };
    const bench::Work add = [&] { const auto sum = a + a; };
    const std::vector<double> seconds =
        bench::median_seconds({bare, transport, checked, add}, std::vector<std::int64_t>(4, 5000), 201);
    if (mesh.rank() != 0) return;
    const char* names[] = {"a bare handshake that gathers one float",
                           "the same by the transport, which checks that ranks agree",
                           "the same by `redistribute_into`, with every check"};
    std::printf("| Call, on 2 threads | ns | Over the bare handshake |\n|---|--:|--:|\n");
    for (std::size_t i = 0; i < 3; ++i)
      std::printf("| %s | %.0f | %.0f |\n", names[i], seconds[i] * 1e9, (seconds[i] - seconds[0]) * 1e9);
    std::printf("| `a + b` on 8x8 | %.0f | |\n", seconds[3] * 1e9);
  });
  return 0;
}

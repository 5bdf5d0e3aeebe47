// Our sides of overhead.py, on one rank or two. For each line that names a call, it checks the result and says so. For
// each number that follows, it prints the seconds that one of so many calls takes. A 0 ends the case.
#include <atomic>
#include <barrier>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "timing.hpp"

using namespace typeshard;

namespace {

struct tp : Axis<"tp"> {};
using Line = Mesh<Cpu, tp>;

// The least that an all-gather from peers' buffers takes: say that ours is ready, read theirs, and say that we have.
struct Mailbox {
  alignas(128) std::atomic<std::int64_t> ready{0};
  alignas(128) std::atomic<std::int64_t> done{0};
  alignas(128) float value = 1;
};

void await(const std::atomic<std::int64_t>& counter, std::int64_t round) {
  while (counter.load() < round) detail::relax_processor();
}

// Gives every rank the words of the standard input. They sleep until one comes.
class Orders {
 public:
  explicit Orders(int ranks) : gate_(ranks) {}

  // Empty at the end.
  std::string next(const Line& mesh) {
    gate_.arrive_and_wait();
    if (mesh.rank() == 0 && !(std::cin >> word_)) word_.clear();
    gate_.arrive_and_wait();
    return word_;
  }

  // `is_right` is asked after the first call.
  template <class Check>
  void serve(const Line& mesh, const bench::Work& work, Check is_right) {
    work();
    if (!is_right()) throw std::runtime_error("typeshard gave a wrong result");
    if (mesh.rank() == 0) std::cout << "right\n";
    while (const std::int64_t calls = std::stoll("0" + next(mesh))) {
      bench::seconds_per_call(work, calls / 2 + 1);
      const double seconds = bench::seconds_per_call(work, calls);
      if (mesh.rank() == 0) std::cout << seconds << '\n';
    }
  }

 private:
  std::barrier<> gate_;
  std::string word_;
};

void serve_addition(const Line& mesh, Orders& orders) {
  const auto ramp = [&](Index step) {
    return tabulate<Replicate>(mesh, Shape<8, 8>{},
                               [=](Index i, Index j) { return static_cast<float>((8 * i + j) * step); });
  };
  const auto a = ramp(1);
  const auto b = ramp(2);
  orders.serve(mesh, [&] { const auto sum = a + b; }, [&] { return to_vector(a + b) == to_vector(ramp(3)); });
}

void serve_handshake(const Line& mesh, Orders& orders, Mailbox& own, const Mailbox& peer) {
  std::int64_t round = own.done.load();
  volatile float received = 0;
  const auto handshake = [&] {
    own.ready.store(++round);
    await(peer.ready, round);
    received = peer.value;
    own.done.store(round);
    await(peer.done, round);
  };
  orders.serve(mesh, handshake, [&] { return received == 1; });
}

void serve_gather(const Line& mesh, Orders& orders, bool is_transport_alone) {
  const auto x = tabulate<Shard<0>>(mesh, Shape<2>{}, [](Index i) { return static_cast<float>(i + 1); });
  const auto out = zeros<float, Replicate>(mesh, Shape<2>{});
  // The part of that call in which ranks are compared, and absent or failed ones noticed.
  const detail::TensorImpl& from = *array_of(x);
  const detail::TensorImpl& to = *array_of(out);
  const detail::Schedule schedule(from.mesh, from.layout, to.mesh, to.layout);
  const detail::Transfer& transfer = schedule.stage(0).transfer;
  const detail::Call call{&transfer, from.data,          to.data,
                          nullptr,   transfer.signature, {"overhead", detail::SourceLocation{}}};
  const bench::Work transport = [&] { from.rank().transport().start(call, detail::Overlap::none); };
  const bench::Work checked = [&] { redistribute_into(out, x); };
  orders.serve(mesh, is_transport_alone ? transport : checked,
               [&] { return to_vector(out) == std::vector<float>{1, 2}; });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string given = argc == 2 ? argv[1] : "";
  if (given != "1" && given != "2") throw std::runtime_error("usage: overhead RANKS, which is 1 or 2");
  const int ranks = std::stoi(given);
  std::cout << std::unitbuf;
  Orders orders(ranks);
  Mailbox boxes[2];
  launch<Line>({ranks}, [&](const Line& mesh) {
    for (std::string name = orders.next(mesh); !name.empty(); name = orders.next(mesh)) {
      if (name == "add") {
        serve_addition(mesh, orders);
      } else if (ranks == 2 && name == "bare") {
        serve_handshake(mesh, orders, boxes[mesh.rank()], boxes[1 - mesh.rank()]);
      } else if (ranks == 2 && (name == "transport" || name == "into")) {
        serve_gather(mesh, orders, name == "transport");
      } else {
        throw std::runtime_error("no such call on this many ranks: " + name);
      }
    }
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// A rank's memory: the heap of large blocks, and tensors that die away from their rank.
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using detail::Heap;
using HostLine = Mesh<Cpu, support::tp>;

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

struct LimitedSystem final : Allocator {
  void* allocate(std::size_t bytes) override {
    if (held + bytes > limit) return nullptr;
    held += bytes;
    return host.allocate(bytes);
  }

  void deallocate(void* data, std::size_t bytes) noexcept override {
    held -= bytes;
    host.deallocate(data, bytes);
  }

  detail::cpu::HostQueue host;
  std::size_t held = 0;
  std::size_t limit = 4096 * mebibyte;
};

TEST_CASE("the heap's blocks never overlap, and all its memory comes back") {
  LimitedSystem system;
  Heap heap(system);
  std::map<std::byte*, std::size_t> live;
  std::minstd_rand random(1);
  int faults = 0;
  for (int step = 0; step < 4000; ++step) {
    if (live.size() > random() % 80) {
      const auto victim = std::next(live.begin(), static_cast<std::ptrdiff_t>(random() % live.size()));
      heap.deallocate(victim->first);
      live.erase(victim);
      continue;
    }
    const std::size_t bytes = Heap::least_block + random() % (Heap::least_block << (random() % 9));
    auto* data = static_cast<std::byte*>(heap.allocate(bytes));
    REQUIRE(data != nullptr);
    data[0] = data[bytes - 1] = std::byte{255};
    const auto above = live.lower_bound(data);
    faults += reinterpret_cast<std::uintptr_t>(data) % 64 != 0;
    faults += above != live.end() && above->first < data + bytes;
    faults += above != live.begin() && std::prev(above)->first + std::prev(above)->second > data;
    live[data] = bytes;
  }
  CHECK(faults == 0);
  CHECK(heap.system_allocations() > 1);
  for (const auto& block : live) heap.deallocate(block.first);
  heap.trim();
  CHECK(system.held == 0);
}

TEST_CASE("the heap serves ever larger blocks from what smaller ones freed") {
  LimitedSystem system;
  Heap heap(system);
  for (std::size_t bytes = mebibyte; bytes < 20 * mebibyte; bytes += bytes / 9) {
    void* const blocks[] = {heap.allocate(bytes), heap.allocate(bytes), heap.allocate(bytes)};
    for (const int i : {0, 2, 1}) heap.deallocate(blocks[i]);
  }
  CHECK(heap.system_allocations() == 1);
}

TEST_CASE("where memory is short, the heap takes only what it needs and gives up what is idle") {
  LimitedSystem system;
  system.limit = 10 * mebibyte;
  Heap heap(system);
  void* first = heap.allocate(6 * mebibyte);
  REQUIRE(first != nullptr);
  CHECK(heap.allocate(6 * mebibyte) == nullptr);
  heap.deallocate(first);
  void* second = heap.allocate(9 * mebibyte);
  REQUIRE(second != nullptr);
  heap.deallocate(second);
}

TEST_CASE("tensors may die on another thread, during their launch or after it") {
  using Row = Tensor<float, Shape<dyn>, HostLine, Replicate>;
  std::vector<Row> outliving;
  std::thread late;
  launch<HostLine>({1}, [&](const HostLine& mesh) {
    const auto batch = [&] {
      std::vector<Row> rows;
      rows.reserve(200);
      for (Index n = 0; n < 200; ++n) rows.push_back(zeros<float, Replicate>(mesh, Shape<dyn>{n * n}));
      return rows;
    };
    std::thread early([rows = batch()]() mutable { rows.clear(); });
    batch();
    early.join();
    CHECK(mesh.memory().bytes_in_use == 0);
    outliving = batch();
    late = std::thread([rows = batch()]() mutable { rows.clear(); });
  });
  outliving.clear();
  late.join();
}

TEST_CASE("a loop of borrowed tensors reuses their bookkeeping, instead of piling it up" *
          doctest::skip(detail::guards_blocks)) {
  launch<HostLine>({1}, [](const HostLine& mesh) {
    float values[4] = {};
    std::set<const void*> places;
    for (int i = 0; i < 100; ++i) {
      const auto x = borrow<Replicate>(mesh, Shape<4>{}, View{values, LocalShape<4>{}});
      places.insert({array_of(x).get(), array_of(x)->storage.get()});
    }
    CHECK(places.size() == 2);
  });
}

}  // namespace

// Reads back the traces of launches on threads.
#include <doctest/doctest.h>

#include <chrono>
#include <filesystem>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "debug/trace.hpp"
#include "support/ranks.hpp"
#include "typeshard/typeshard.hpp"

namespace {

using namespace typeshard;
using support::Line;
using support::mentions;
using support::tp;
using traces::Slice;
using traces::Tracing;

auto rows(const Line& mesh) { return zeros<float, Shard<0>>(mesh, Shape<dyn, dyn>{7, 8}); }

}  // namespace

TEST_CASE("a trace has each rank's operations, gradients and collectives, with their lines and bytes") {
  const Tracing trace("step.json");
  Traffic traffic[3];
  const int first = __LINE__ + 3;
  launch<Line>({3}, [&](const Line& mesh) {
    const auto w = zeros<float, Shard<1>>(mesh, Shape<dyn, dyn>{5, 8}).requires_grad();
    const auto x = redistribute<Shard<1>>(rows(mesh));
    const auto y = linear(x, w);
    auto started = start_redistribute<Shard<0>>(y);
    backward(sum(started.wait()));
    to_vector(y);
    traffic[mesh.rank()] = mesh.traffic();
  });

  for (const Slice& slice : traces::read(trace.file())) CHECK(slice.end >= slice.begin);
  const std::vector<Slice> collectives = trace.slices("collective");
  for (int rank = 0; rank < 3; ++rank) {
    Traffic traced;
    for (const Slice& slice : collectives) {
      if (!slice.is_on(rank)) continue;
      ++traced.collectives;
      traced.bytes_received += slice.arguments.at("bytes_received").get<Index>();
    }
    CHECK(traced.collectives == traffic[rank].collectives);
    CHECK(traced.bytes_received == traffic[rank].bytes_received);
  }

  const auto each = [&](const std::string& name, int line, const std::string& parent) {
    CAPTURE(name);
    const std::vector<Slice> found = trace.slices(name);
    REQUIRE(found.size() == 3);
    for (const Slice& slice : found) {
      CHECK(slice.is_at(line));
      if (!parent.empty()) CHECK(slice.parent == parent);
    }
    return found[0];
  };
  CHECK(each("all_to_all", first, "redistribute").arguments.at("from") == "float[7, 8] (tp: Shard<0>)");
  const Slice product = each("linear", first + 1, "launch");
  CHECK(product.arguments.at("result") == "float[7, 5] (tp: Partial<Sum>)");
  CHECK(product.arguments.at("local_bytes") == 7 * 5 * 4);
  each("gradient of linear", first + 1, "backward");
  each("wait()", first + 3, "launch");
  each("all_reduce", first + 4, "to_vector");
  const Slice overlapped = each("reduce_scatter", first + 2, "");
  CHECK(mentions(overlapped.track, "started collectives") == std::is_same_v<support::Device, Cpu>);
}

TEST_CASE("the trace of a rank that is kept waiting is on disk meanwhile, and says for whom") {
  const Tracing trace("wait.json");
  launch<Mesh<Cpu, tp>>({2}, [&](const auto& mesh) {
    const auto x = zeros<float, Shard<0>>(mesh, Shape<4>{});
    bool is_seen = mesh.rank() == 0;
    for (int tries = 0; tries < 30'000 && !is_seen; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      std::ifstream file(trace.file());
      for (std::string line; std::getline(file, line);) is_seen = is_seen || mentions(line, "wait for rank 1");
    }
    CHECK(is_seen);
    to_vector(x);
  });
  const std::vector<Slice> waits = trace.slices("wait for rank 1");
  REQUIRE(!waits.empty());
  CHECK(waits[0].is_on(0));
  CHECK(waits[0].parent == "all_gather");
}

TEST_CASE("launches share a trace, side by side too, and one without the variable adds nothing") {
  const Tracing trace("launches.json");
  const auto run = [] { launch<Line>({2}, [](const Line& mesh) { to_vector(rows(mesh)); }); };
  run();
  std::thread other(run);
  run();
  other.join();
  unsetenv("TYPESHARD_TRACE");
  run();
  std::multiset<int> launches;
  for (const Slice& slice : trace.slices("to_vector")) launches.insert(slice.process);
  CHECK(launches.size() == 6);
  for (const int process : launches) CHECK(launches.count(process) == 2);
}

TEST_CASE("the trace of a failed launch is whole, and names stay text in it") {
  struct odd : Axis<"a\"b\\c\n\xc3\xa9\xff", 2> {};
  const Tracing trace("failure.json");
  const detail::SourceLocation where{"dir\\\"},{\t\xe2\x82.cpp", 7};
  const auto body = [&](const auto& mesh) {
    const auto x = zeros<float, Shard<0>>(mesh, Shape<4>{});
    to_vector(x, where);
    if (mesh.rank() == 1) throw std::runtime_error("a \"reason\"");
    to_vector(x);
  };
  using Odd = Mesh<Cpu, odd>;
  CHECK_THROWS_AS(launch<Odd>(body), std::runtime_error);
  for (const Slice& slice : traces::read(trace.file())) CHECK(slice.end >= slice.begin);
  const Slice gather = trace.slices("all_gather").at(0);
  CHECK(gather.arguments.at("over") == "a\"b\\c\n\xc3\xa9?");
  CHECK(gather.arguments.at("source") == "dir\\\"},{\t??.cpp:7");
  const Slice failure = trace.slices("failure").at(0);
  CHECK(failure.is_on(1));
  CHECK(failure.arguments.at("message") == "a \"reason\"");
}

TEST_CASE("a trace that cannot be written stops the launch before it starts") {
  const Tracing trace("absent/trace.json");
  for (const std::string& path : {trace.file().string(), std::string("/dev/full"), std::string("/")}) {
    setenv("TYPESHARD_TRACE", path.c_str(), 1);
    const std::string message = support::error_of([] { launch<Line>({1}, [](const Line&) { FAIL_CHECK("ran"); }); });
    CHECK(mentions(message, "TYPESHARD_TRACE names \"" + path + "\", which cannot be written: "));
  }
}

TEST_CASE("a long trace is written as it grows, and at its limit ends without ending the run") {
  const Tracing trace("long.json");
  const Index limit = std::exchange(detail::TraceFile::max_bytes, 150'000);
  launch<Line>({1}, [&](const Line& mesh) {
    for (int i = 0; i < 3000; ++i) rows(mesh);
    CHECK(std::filesystem::file_size(trace.file()) >= 150'000);
  });
  detail::TraceFile::max_bytes = limit;
  CHECK(std::filesystem::file_size(trace.file()) < 220'000);
  CHECK(trace.slices("zeros").size() > 500);
}

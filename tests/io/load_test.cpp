// The typed front of the safetensors reader.
#include <fstream>
#include <numeric>
#include <vector>

#include "fixtures.hpp"
#include "support/ranks.hpp"
#include "typeshard/safetensors.hpp"

using namespace typeshard;
using support::Line;
using support::mentions;

TEST_CASE("each rank loads only its own piece, in the shape that it asks for") {
  const io_fixtures::ScratchFolder folder;
  std::vector<float> values(40);
  std::iota(values.begin(), values.end(), -3.0F);
  const Index step = 7;
  save(folder / "model.safetensors", {{"w", View{values.data(), Shape<10, 4>{}}}, {"step", View{&step, Shape<>{}}}});

  const Safetensors files(folder.path());
  CHECK(files.shape("w") == std::vector<Index>{10, 4});
  launch<Line>({8}, [&](const Line& mesh) {
    CHECK(to_vector(load<float, Shard<0>>(mesh, Shape<10, 4>{}, files, "w")) == values);
  });
  CHECK(files.bytes_read() == 160);
  launch<Line>({3}, [&](const Line& mesh) {
    CHECK(to_vector(load<double, Shard<1>>(mesh, Shape<2, dyn, 4>{5}, files, "w")) ==
          std::vector<double>(values.begin(), values.end()));
    CHECK(to_vector(load<int, Replicate>(mesh, Shape<>{}, files, "step")) == std::vector{7});
  });
}

TEST_CASE("a wrong shape or name is refused on every rank, even one whose piece is empty") {
  const io_fixtures::ScratchFolder folder;
  const std::vector<float> values(32);
  save(folder / "a.safetensors", {{"w", View{values.data(), Shape<8, 4>{}}}});
  const Safetensors files(folder / "a.safetensors");
  launch<Line>({4}, [&](const Line& mesh) {
    const std::string message = support::error_of([&] { load<float, Shard<0>>(mesh, Shape<6, 4>{}, files, "w"); });
    for (const char* part : {"a.safetensors", "w", "[8, 4]", "[6, 4]"}) CHECK(mentions(message, part));
    CHECK(mentions(support::error_of([&] { load<float, Shard<0>>(mesh, Shape<1>{}, files, "bias"); }), "bias"));
  });
}

TEST_CASE("a config gives typed values, fallbacks for what is absent or null, and errors that name the key") {
  const io_fixtures::ScratchFolder folder;
  std::ofstream(folder / "config.json") << R"({"n": 7.68e2, "eps": 1e-5, "inner": null})";
  const Config config(folder / "config.json");
  CHECK(config.get<Index>("n") == 768);
  CHECK(config.get<Index>("inner", 5) == 5);
  CHECK(mentions(support::error_of([&] { config.get<Index>("eps"); }), "eps"));
}

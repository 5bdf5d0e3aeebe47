// The typed front of the safetensors reader.
#include <complex>
#include <cstdint>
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

TEST_CASE("Q, K and V that are stored as one matrix give each rank rows of all three") {
  const io_fixtures::ScratchFolder folder;
  const float rows[] = {0, 1, 2, 3, 4, 5, 6, 7};
  save(folder / "model.safetensors", {{"qkv", View{rows, Shape<8, 1>{}}}});
  const Safetensors files(folder.path());
  launch<Line>({2}, [&](const Line& mesh) {
    std::vector<float> held;
    for (const auto& [first, count] : {std::pair<Index, Index>{0, 4}, {4, 2}, {6, 2}}) {
      const auto part = zeros<float, Shard<0>>(mesh, Shape<dyn, dyn>{count, 1});
      load_into(part, files, "qkv", {}, {0, first, 8});
      for (const float row : support::piece(part)) held.push_back(row);
    }
    CHECK(held == (mesh.rank() == 0 ? std::vector<float>{0, 1, 4, 6} : std::vector<float>{2, 3, 5, 7}));
  });
  CHECK(files.bytes_read() == 32);
}

TEST_CASE("load_into transposes, converts and fills a part, with no second copy") {
  // More than is staged at once.
  constexpr Index in = 601, heads = 5, width = 99, stored_out = 3 * heads * width;
  const io_fixtures::ScratchFolder folder;
  std::vector<double> values(in * stored_out);
  std::iota(values.begin(), values.end(), 1.0);
  save(folder / "model.safetensors", {{"w", View{values.data(), Shape<in, stored_out>{}}}});
  const Safetensors files(folder.path());
  CHECK(files.element("w") == "F64");
  CHECK(files.rows<float>("w", 2, 1).at(stored_out - 1) == 3 * stored_out);
  const Index before = files.bytes_read();
  const StoredAs form{{{0, 1}}, {3, 0, 1, 2}, {in, heads * width}};
  for (const Index ranks : {1, 4}) {
    launch<Line>({ranks}, [&](const Line& mesh) {
      const Shape<2, heads, width, in> shape;
      const auto x = zeros<float, Shard<1>>(mesh, shape);
      load_into(x, files, "w", form, {1, heads * width, stored_out});
      CHECK(mesh.memory().peak_bytes - mesh.memory().bytes_in_use <= 1 << 19);
      CHECK(to_vector(x) == to_vector(tabulate<Replicate>(mesh, shape, [&](Index part, Index head, Index i, Index j) {
              return float(part * (j * stored_out + (heads + head) * width + i + 1));
            })));
      const auto error_with = [&](const StoredAs& given, const StoredWithin& within) {
        return support::error_of([&] { load_into(x, files, "w", given, within); });
      };
      CHECK(mentions(error_with(form, {}), "has shape [601, 1485]; expected [601, 495]"));
      CHECK(mentions(error_with(form, {1, stored_out - 1, stored_out}), "has no room"));
      CHECK(mentions(error_with({{{0, 2}}}, {}), "has no 1 indices from 2"));
    });
  }
  CHECK(files.bytes_read() - before == in * heads * width * 8 * 2);
}

TEST_CASE("a config gives typed values, fallbacks for what is absent or null, and errors that name the key") {
  const io_fixtures::ScratchFolder folder;
  std::ofstream(folder / "config.json") << R"({"n": 7.68e2, "eps": 1e-5, "inner": null})";
  const JsonConfig config(folder / "config.json");
  CHECK(config.get<Index>("n") == 768);
  CHECK(config.get<Index>("inner", 5) == 5);
  CHECK(mentions(support::error_of([&] { config.get<Index>("eps"); }), "eps"));
}

TEST_CASE("bool, small integers and complex numbers are saved and loaded") {
  using Single = std::complex<float>;
  const io_fixtures::ScratchFolder folder;
  const bool mask[] = {true, false, true};
  const std::int16_t levels[] = {-2, 3, 300};
  const Single waves[] = {{1, 2}, {3, 4}, {5, -6}};
  const Shape<3> three;
  save(folder / "model.safetensors",
       {{"mask", View{mask, three}}, {"levels", View{levels, three}}, {"waves", View{waves, three}}});

  const Safetensors files(folder.path());
  CHECK(files.element("mask") + files.element("levels") + files.element("waves") == "BOOLI16C64");
  CHECK(files.rows<bool>("mask", 1, 2) == std::vector{false, true});
  CHECK(files.rows<std::int8_t>("levels", 0, 2) == std::vector<std::int8_t>{-2, 3});
  launch<Line>({4}, [&](const Line& mesh) {
    CHECK(to_vector(load<bool, Shard<0>>(mesh, three, files, "mask")) == std::vector{true, false, true});
    CHECK(to_vector(load<Single, Shard<0>>(mesh, three, files, "waves")) == std::vector(waves, waves + 3));
  });
  CHECK(files.rows<std::complex<double>>("waves", 2, 1)[0] == std::complex<double>(5, -6));

  using io_fixtures::check_error;
  check_error([&] { files.rows<std::int8_t>("levels", 0, 3); }, {"300", "int8"});
  check_error([&] { files.rows<Single>("levels", 0, 3); }, {"I16", "complex<float>", "C64"});
  const Safetensors damaged(folder.write("two", io_fixtures::one_tensor_file("mask", "BOOL", "[1]", "\2")));
  check_error([&] { damaged.rows<bool>("mask", 0, 1); }, {"holds 2", "bool"});
}

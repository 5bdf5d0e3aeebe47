// Experts' weights keep their meaning between any layout in a file and any layout in a layer.
#include "fixtures.hpp"
#include "moe/reference.hpp"
#include "typeshard/expert_files.hpp"
#include "typeshard/train.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

template <class Pairs>
using Routed = RoutedExperts<double, dyn, dyn, dyn, Plane, dp, tp, Pairs>;
template <class Pairs>
using Shared = SharedExpert<double, dyn, dyn, Plane, tp, Pairs>;

Values stored(const Safetensors& files, const std::string& name, const Indices& shape) {
  CHECK(files.shape(name) == shape);
  Values values(std::size_t(ref::count_of(shape)));
  files_of(files).read(name, shape, Indices(shape.size()), shape, values.data());
  return values;
}

template <class Pairs>
void check_round_trips(const Plane& mesh, const std::string& path) {
  const Dense gate_up = smooth({3, 2, 6, 2}, 1);
  const Dense down = smooth({3, 2, 6}, 2);
  const auto in_blocks = [&](Index block) {
    return ref::transpose(ref::reshape(gate_up, {3, 2, 6 / block, block, 2}), 1, 2);
  };
  const Dense own = Pairs::block > 0 ? in_blocks(std::max<Index>(Pairs::block, 1)) : gate_up;
  const Dense own_down = Pairs::block > 0 ? ref::reshape(down, {3, 2, 3, 2}) : down;
  using Layer = Routed<Pairs>;
  const Layer layer(place<typename Layer::gate_up_type>(mesh, own), place<typename Layer::down_type>(mesh, own_down));

  const StoredExperts forms[] = {{"a.{}.gate", "a.{}.up", "a.{}.down"},
                                 {"b.gate", "b.up", "b.down"},
                                 {"c.fused", "", "c.down"},
                                 {"d.{}.fused", "", "d.{}.down", 2},
                                 {"e.fused", "", "e.down", 3}};
  SafetensorsWriter writer(mesh);
  for (const StoredExperts& form : forms) add_experts(writer, layer, form);
  writer.write(path);

  const Safetensors files(path);
  CHECK(stored(files, "a.2.up", {6, 2}) == ref::slice(ref::slice(gate_up, 0, 2, 1), 1, 1, 1).values);
  CHECK(stored(files, "a.1.down", {2, 6}) == ref::slice(down, 0, 1, 1).values);
  CHECK(stored(files, "b.gate", {3, 6, 2}) == ref::slice(gate_up, 1, 0, 1).values);
  CHECK(stored(files, "c.fused", {3, 12, 2}) == gate_up.values);
  CHECK(stored(files, "d.1.fused", {12, 2}) == ref::slice(in_blocks(2), 0, 1, 1).values);
  CHECK(stored(files, "e.fused", {3, 12, 2}) == in_blocks(3).values);
  for (const StoredExperts& form : forms) {
    const auto loaded = load_experts<Layer>(mesh, Shape<dyn, dyn, dyn>{3, 2, 6}, files, form);
    CHECK(to_vector(loaded.gate_up) == own.values);
    CHECK(to_vector(loaded.down) == down.values);
  }
  // Even on a rank that holds no expert.
  CHECK(mentions(error_of([&] { load_experts<Layer>(mesh, Shape<dyn, dyn, dyn>{4, 2, 6}, files, forms[0]); }),
                 "a.3.gate"));
  CHECK(mentions(error_of([&] { load_experts<Layer>(mesh, Shape<dyn, dyn, dyn>{3, 2, 4}, files, forms[2]); }),
                 "has shape [3, 12, 2]; expected [3, 8, 2]"));
}

TEST_CASE("routed experts are saved to, and loaded from, every stored layout") {
  const io_fixtures::ScratchFolder folder;
  for (const Sizes& sizes : {Sizes{1, 1}, {2, 2}, {4, 1}, {1, 4}}) {
    launch<Plane>(sizes, [&](const Plane& mesh) { check_round_trips<Halves>(mesh, folder / "halves.safetensors"); });
    launch<Plane>(sizes,
                  [&](const Plane& mesh) { check_round_trips<Interleaved<2>>(mesh, folder / "blocks.safetensors"); });
  }
}

TEST_CASE("a [gate; up] checkpoint gives the same output in a layer that interleaves by 32") {
  const io_fixtures::ScratchFolder folder;
  const Dense gate_up = smooth({2, 96, 3}, 1);
  const Dense down = smooth({3, 96}, 2);
  save(folder / "model.safetensors",
       {{"fc1", View{gate_up.values.data(), Shape<192, 3>{}}}, {"fc2", View{down.values.data(), Shape<3, 96>{}}}});
  const Safetensors files(folder.path());
  launch<Plane>({1, 2}, [&](const Plane& mesh) {
    const auto layer = load_experts<Shared<Interleaved<32>>>(mesh, Shape<dyn, dyn>{3, 96}, files, {"fc1", "", "fc2"});
    const Dense x = smooth({5, 3}, 3);
    expect_close(values_of(layer(place<Matrix<R, S0, double>>(mesh, x))), moe::shared(x, gate_up, down).values, 1e-13);
  });
  CHECK(files.bytes_read() == 3 * 96 * 3 * 8);
}

TEST_CASE("under TP 2 and FSDP 2, each TP rank has its own gates and their up projections") {
  const io_fixtures::ScratchFolder folder;
  const Values rows{0, 1, 2, 3, 4, 5, 6, 7};
  save(folder / "model.safetensors",
       {{"fc1", View{rows.data(), Shape<8, 1>{}}}, {"fc2", View{rows.data(), Shape<1, 4>{}}}});
  const Safetensors files(folder.path());
  launch<Plane>({2, 2}, [&](const Plane& mesh) {
    const auto layer = load_experts<Shared<Halves>>(mesh, Shape<dyn, dyn>{1, 4}, files, {"fc1", "", "fc2"});
    fully_shard<dp>(layer);
    const Gathered use(layer);
    CHECK(piece(layer.gate_up) == (mesh.coordinate(tp{}) == 0 ? Values{0, 1, 4, 5} : Values{2, 3, 6, 7}));
  });
}

}  // namespace

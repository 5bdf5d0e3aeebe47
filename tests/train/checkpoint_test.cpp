// Checkpoints across meshes, and plain files of sharded tensors. The other cases that need JSON are included here,
// since compiling its parser takes most of the time.
#include <complex>
#include <numeric>

#include "train/saving.hpp"

#include "train/mlp_cases.hpp"
#ifndef TYPESHARD_TEST_CUDA
#include "train/fault_cases.hpp"
#endif

namespace {

using namespace stock;

constexpr const char* model_file = "checkpoint-1.model.safetensors";
constexpr const char* optimizer_file = "checkpoint-1.optimiser.safetensors";
constexpr const char* manifest_file = "typeshard-checkpoint.json";

Values stored(const fs::path& file, const std::string& name, const Indices& shape) {
  const detail::TensorFiles files(file);
  CHECK(files.entry(name).shape == shape);
  Values values(detail::to_size(reference::count_of(shape)));
  files.read(name, shape, Indices(shape.size()), shape, values.data());
  return values;
}

Model small(const Plane& mesh, DType dtype = DType::f32, const Indices& shape = {8, 4}, const char* name = "weight") {
  Model model;
  model.add(name, laid_out(mesh, dtype, pattern(shape, 1), {shard(0), shard(1)}));
  return model;
}

TEST_CASE("a checkpoint holds whole tensors, and loads on any mesh and number of stages") {
  for (const Sizes& sizes : {Sizes{1, 1}, {2, 2}, {2, 4}}) {
    in_folder(sizes, [](const Plane& mesh, const fs::path& folder) {
      const Checkpoint checkpoint(mesh, folder / "new" / "run");
      CHECK(!checkpoint.exists());
      checkpoint.save(assortment(mesh, DType::f32, 5));
      CHECK(checkpoint.exists());
      const fs::path file = checkpoint.model_file();
      for (const auto& [name, shape] : shapes) CHECK(stored(file, name, shape) == pattern(shape, 5 + name[0]).values);

      const TrainingProgress progress{3, Key{~0ULL}, {{"row", -(Index{1} << 62)}}, {{"data", "a \"b\"\n"}}};
      Run first(mesh, assortment(mesh, DType::bf16), 3);
      checkpoint.save(first.model, first.optimizer, progress);
      const Index half = detail::max(mesh.size() / 2, 1);
      const auto fewer = submesh<dp, tp>(refactor<cp, dp, tp>(mesh, {mesh.size() / half, 1, half}));
      for (const Plane& other : {mesh, refactor<dp, tp>(mesh, {mesh.size(), 1}), fewer, split_view(mesh, 0)}) {
        Run resumed(other, assortment(other, DType::bf16, 9), 1);
        CHECK(Checkpoint(other, folder / "new" / "run").load(resumed.model, resumed.optimizer) == progress);
        resumed.step();
        CHECK(resumed.state() == Run(other, assortment(other, DType::bf16), 4).state());
      }
    });
  }
}

TEST_CASE("a checkpoint that is saved under one splitting rule loads under another") {
  in_folder({2, 3}, [](const Plane& mesh, const fs::path& folder) {
    const Indices shape{200, 9};
    for (Index choice = 0; choice < 5; ++choice) {
      const Plane view = split_view(mesh, choice);
      const Checkpoint checkpoint(view, folder);
      checkpoint.save(small(view, DType::f32, shape));
      CHECK(stored(checkpoint.model_file(), "weight", shape) == pattern(shape, 1).values);
      const Plane other = split_view(mesh, choice + 1);
      Model loaded;
      loaded.add("weight", laid_out(other, DType::f32, pattern(shape, 2), {shard(0), shard(1)}));
      checkpoint.load(loaded);
      CHECK(loaded.pieces() == small(other, DType::f32, shape).pieces());
    }
  });
}

TEST_CASE("large tensors, split along any dimension, pass through small buffers") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    // Several slabs and staging buffers long, with rows of a few elements.
    const detail::Extents shape{3, {3, 70001, 7}};
    const Layout layout = with_shape(device_mesh_of(mesh).grid().layout, DType::i64, shape);
    std::vector<Index> values(detail::to_size(whole_box(layout).count));
    std::iota(values.begin(), values.end(), 0);
    const auto zeros = [&](const Placement& along_dp, const Placement& along_tp) {
      Layout placed = layout;
      placed.placement[0] = along_dp;
      placed.placement[1] = along_tp;
      return make_zeros({device_mesh_of(mesh), DType::i64, shape, pack_placements(placed)}, here);
    };
    Model model;
    const Array& x = model.add("w", zeros(shard(0), shard(2)));
    detail::Queue& queue = x->rank().queue();
    queue.upload(copy_between(whole_box(layout), x->box), 8, reinterpret_cast<std::byte*>(values.data()), x->data);
    const Checkpoint checkpoint(mesh, folder);
    checkpoint.save(model);
    // A slab, its result, and what NCCL packs; the tensor has 11 MiB.
    CHECK(mesh.memory().peak_bytes < x->bytes() + (Index{std::same_as<Device, Cpu> ? 5 : 7} << 20));

    for (const Placements& next : {Placements{{}, shard(1)}, {shard(2, 1), shard(2)}, {{}, shard(2)}}) {
      model.add("w", zeros(next[0], next[1]));
      checkpoint.load(model);
      checkpoint.save(model);
    }
    model.add("w", zeros({}, {}));
    checkpoint.load(model);
    std::vector<Index> found(values.size());
    queue.download(x->data, reinterpret_cast<std::byte*>(found.data()), x->bytes());
    CHECK((found == values));
  });
}

TEST_CASE("across element types, a checkpoint gives its most precise values") {
  in_folder({2, 1}, [](const Plane& mesh, const fs::path& folder) {
    const Checkpoint checkpoint(mesh, folder);
    Run exact(mesh, small(mesh), 2);
    Run narrow(mesh, small(mesh, DType::bf16), 0);
    Run wide(mesh, small(mesh), 0);
    checkpoint.save(exact.model, exact.optimizer);
    checkpoint.load(narrow.model, narrow.optimizer);
    CHECK(narrow.model.pieces() != exact.model.pieces());
    checkpoint.save(narrow.model, narrow.optimizer);
    checkpoint.load(wide.model, wide.optimizer);
    CHECK(wide.state() == exact.state());
  });
}

TEST_CASE("a checkpoint that does not fit is refused on every rank, and changes nothing") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    const Checkpoint checkpoint(mesh, folder);
    Run run(mesh, small(mesh), 1);
    expect_error([&] { checkpoint.load(run.model); }, {"holds no checkpoint"});
    checkpoint.save(run.model, run.optimizer);
    expect_error([&] { checkpoint.load(small(mesh, DType::f32, {6, 4})); },
                 {"'weight'", model_file, "[8, 4]", "[6, 4]"});
    expect_error([&] { checkpoint.load(small(mesh, DType::i64)); }, {"holds float, but the model's holds int64"});
    expect_error([&] { checkpoint.load(Model()); }, {"'weight' was saved, but no rank has a place for it"});
    expect_error([&] { checkpoint.load(small(mesh), run.optimizer); }, {"trains 'weight', which the model lacks"});

    Model larger = small(mesh);
    Sgd other(mesh, larger);
    expect_error([&] { checkpoint.load(larger, other); }, {"the state of AdamW, not of Sgd"});
    if (mesh.coordinate(dp{}) == 1) larger.add("weights", laid_out(submesh<tp>(mesh), DType::f32, pattern({2}, 0), {}));
    expect_error([&] { checkpoint.load(larger); }, {"'weights' is missing; the nearest are 'weight'", "on rank 2"});
    CHECK(piece_of(larger["weight"]) == piece_of(small(mesh)["weight"]));

    // A tied weight loads by any of its names.
    Parameters tied;
    tied.add("", small(mesh, DType::f32, {8, 4}, "head"));
    tied.add("weight", Untyped<float>(Array(entries_of(tied)[0].handle())));
    checkpoint.load(tied);
    CHECK(piece_of(entries_of(tied)[0].value()) == piece_of(run.model["weight"]));
  });
}

TEST_CASE("a save that would lose something is refused, and leaves the folder as it was") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    const Checkpoint checkpoint(mesh, folder);
    const std::set<std::string> theirs = {"checkpoint-2.model.safetensors", "checkpoint.json", "model.safetensors"};
    checkpoint.save(small(mesh));
    on_first(mesh, [&] {
      for (const std::string& name : theirs) overwrite(folder / name, name);
    });
    checkpoint.save(small(mesh), {.step = 2});

    Model staged;
    staged.add("layers.0", laid_out(submesh<tp>(mesh), DType::f32, pattern({5}, mesh.coordinate(dp{})), {shard(0)}));
    expect_error([&] { checkpoint.save(staged); }, {"must be replicas", "'layers.0'"});
    expect_error([&] { checkpoint.save(small(mesh), {.step = mesh.rank()}); }, {"the same progress"});
    expect_error([&] { checkpoint.save(small(mesh), {.notes = {{"a", "\xff"}}}); }, {"UTF-8"});
    expect_error([&] { Checkpoint(mesh, folder / std::to_string(mesh.rank())).save(small(mesh)); }, {"same folder"});
    expect_error([&] { Checkpoint(mesh, folder / "checkpoint.json").save(small(mesh)); }, {"cannot be made a folder"});
    std::optional<detail::FolderTransaction> rival;
    on_first(mesh, [&] { rival.emplace(folder); });
    expect_error([&] { checkpoint.save(small(mesh)); }, {"another save into this folder"});
    on_first(mesh, [&] { rival.reset(); });

    CHECK(checkpoint.verify().step == 2);
    std::set<std::string> expected = theirs;
    expected.insert({manifest_file, "checkpoint-3.model.safetensors"});
    CHECK(names_in(folder) == expected);
    for (const std::string& name : theirs) CHECK(bytes_in(folder / name) == name);
  });
}

TEST_CASE("damage is found and named, and the model stays as it was") {
  in_folder({1, 2}, [](const Plane& mesh, const fs::path& folder) {
    const Checkpoint checkpoint(mesh, folder);
    Run saved(mesh, small(mesh, DType::bf16, {2, 3}), 2);
    checkpoint.save(saved.model, saved.optimizer);
    Run run(mesh, small(mesh, DType::bf16, {2, 3}), 1);
    const auto before = run.state();
    const auto load = [&] { checkpoint.load(run.model, run.optimizer); };
    for (const char* name : {model_file, optimizer_file, manifest_file}) {
      const std::string whole = bytes_in(folder / name);
      const auto refused = [&](const std::string& bytes, const char* words) {
        on_first(mesh, [&] { overwrite(folder / name, bytes); });
        expect_error(load, {name, name == manifest_file ? "" : words});
      };
      // Every byte takes too long on pretend GPUs.
      for (std::size_t at = 0; at < whole.size(); at += std::same_as<Device, Cpu> && !run_on_processes ? 1 : 37) {
        std::string flipped = whole;
        flipped[at] = static_cast<char>(flipped[at] ^ (1 << (at % 8)));
        refused(flipped, "is damaged");
      }
      refused(whole.substr(0, whole.size() - 2), "is truncated");
      refused("", "is truncated");
      refused(whole + "x", "is damaged");
      on_first(mesh, [&] { fs::remove(folder / name); });
      CHECK(checkpoint.exists());
      expect_error(load, {name, "is missing"});
      on_first(mesh, [&] { overwrite(folder / name, whole); });
    }
    CHECK(run.state() == before);

    on_first(mesh, [&] {
      std::string edited = "\xef\xbb\xbf";
      for (const char c : bytes_in(folder / manifest_file))
        edited += c == '\n' ? std::string("\r\n") : std::string(1, c);
      overwrite(folder / manifest_file, edited);
    });
    load();
    CHECK(run.state() == saved.state());

    // A run can still save.
    on_first(mesh, [&] { overwrite(folder / manifest_file, "{"); });
    checkpoint.save(run.model, {.step = 4});
    CHECK(checkpoint.verify().step == 4);
    CHECK(fs::exists(folder / model_file));
  });
}

TEST_CASE("the fixture of format version 1 opens, and a later version is refused") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    fs::path fixture = fs::path(__FILE__).parent_path() / "fixtures/version-1";
    if (!fs::exists(fixture)) fixture = "tests/train/fixtures/version-1";
    Model model = small(mesh, DType::f32, {3, 4});
    model.add("bias", laid_out(mesh, DType::bf16, pattern({3}, 0), {}));
    model.add("seen", laid_out(mesh, DType::i64, {{2}, {0, 0}}, {}));
    AdamW optimizer(mesh, model);
    const TrainingProgress progress = Checkpoint(mesh, fixture).load(model, optimizer);
    CHECK(progress == TrainingProgress{8, Key{0xfedcba9876543210U}, {{"row", -3}}, {{"data", "caf\xc3\xa9 \"1\"\n"}}});
    CHECK(optimizer.steps() == 7);
    CHECK(piece_of(model["bias"]) == Values{1, -2, 0.5});
    CHECK(piece_of(model["seen"]) == Values{-5, 0x1p40});
    const Dense weight = reference::generate({3, 4}, [](const Indices& i) { return double(4 * i[0] + i[1]) / 4 - 1; });
    CHECK(piece_of(model["weight"]) == expected_piece(model["weight"], weight));

    const Checkpoint again(mesh, folder);
    again.save(model, optimizer, progress);
    for (const char* name : {model_file, optimizer_file, manifest_file}) {
      CHECK(bytes_in(folder / name) == bytes_in(fixture / name));
    }

    on_first(mesh, [&] {
      const std::string sum = detail::hexadecimal(detail::checksum_of(R"({"version":2})"));
      overwrite(folder / manifest_file, R"({"version": 2, "checksum": ")" + sum + R"("})");
    });
    expect_error([&] { again.load(model); }, {"has format version 2"});
    expect_error([&] { again.save(model); }, {"has format version 2"});
  });
}

TEST_CASE("SafetensorsWriter stores parts, other orders, merged shapes and other types") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    const Dense whole = pattern({2, 5, 3}, 0);
    const Dense tall = pattern({301, 3}, 1);
    const auto fused = place<Batch<S2, S1>>(mesh, whole);
    const fs::path file = folder / "model.safetensors";
    SafetensorsWriter writer(mesh);
    writer.add<bf16>("up", fused, {.parts = {{0, 1}}, .shape = {5, 3}});
    writer.add("merged", fused, {.shape = {10, 3}});
    writer.add<double>("turned", fused, {.parts = {{1, 1, 3}}, .order = {2, 0, 1}, .shape = {3, 6}});
    writer.add("wide", place<Matrix<R, S0>>(mesh, tall), {.order = {1, 0}});
    writer.add<f16>("joined", place<Matrix<R, S1>>(mesh, tall));
    writer.append(1, place<Matrix<S0, R>>(mesh, tall), {.parts = {{1, 2}}});
    writer.append(1, place<Matrix<S1, S0>>(mesh, tall));
    expect_error([&] { writer.append(1, fused); }, {"'joined' of shape [301, 7] cannot take [2, 5, 3]"});
    expect_error([&] { writer.add("x", fused, {.shape = {3, 10}}); }, {"'x'", "[2, 5, 3] cannot give [3, 10]"});
    expect_error([&] { writer.add("x", fused, {.parts = {{0, 2}}}); }, {"dimension 0 has no 1 indices from 2"});
    expect_error([&] { writer.add("x", fused, {.order = {0, 1, 1}}); }, {"each of its dimensions once"});
    expect_error([&] { writer.add<int>("x", fused); }, {"only floating types convert"});
    expect_error([&] { writer.add("x", place<Matrix<R, P>>(mesh, tall)); }, {"Partial"});
    expect_error([&] { writer.write(folder / "nowhere" / "x"); }, {"nowhere", "cannot be created"});
    writer.write(file);

    CHECK(stored(file, "up", {5, 3}) == Values(whole.values.begin() + 15, whole.values.end()));
    CHECK(detail::TensorFiles(file).entry("up").dtype.name == "BF16");
    CHECK(stored(file, "merged", {10, 3}) == whole.values);
    const auto turned = [&](const Indices& i) { return whole.at({i[1], i[2] + 1, i[0]}); };
    CHECK(stored(file, "turned", {3, 6}) == reference::generate({3, 2, 3}, turned).values);
    const auto wide = [&](const Indices& i) { return tall.at({i[1], i[0]}); };
    CHECK(stored(file, "wide", {3, 301}) == reference::generate({3, 301}, wide).values);

    const auto joined = [&](const Indices& i) { return tall.at({i[0], i[1] == 3 ? 2 : i[1] % 4}); };
    CHECK(stored(file, "joined", {301, 7}) == reference::generate({301, 7}, joined).values);

    writer.add("up", fused);
    expect_error([&] { writer.write(file); }, {"two tensors as 'up'"});
    CHECK(names_in(folder) == std::set<std::string>{"model.safetensors"});
  });
}

TEST_CASE("a checkpoint holds bool, small integers and complex numbers") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    // Rows this many and this short are traded before they are written.
    const Indices shape{70, 3};
    const Values numbers = pattern({70, 3, 2}, 1).values;
    std::vector<std::uint8_t> bits(std::size_t{70} * 3 * 8);
    for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = i * i % 7 < 2 ? 1 : 0;
    const auto split = [&](DType type, const void* data, int dim) {
      Layout layout = with_shape(device_mesh_of(mesh).grid().layout, type, extents_of(shape));
      layout.placement[dim] = shard(dim);
      return make_from_whole({device_mesh_of(mesh), type, extents_of(shape), pack_placements(layout)},
                             detail::Foreign{data, extents_of(shape), true}, here);
    };
    const auto bytes_of = [](const detail::Array& x) {
      std::vector<std::byte> bytes(detail::to_size(x->bytes()));
      x->rank().queue().download(x->data, bytes.data(), x->bytes());
      return bytes;
    };
    for (const DType type : {DType::boolean, DType::i8, DType::u16, DType::c64, DType::c128}) {
      const void* data = type == DType::c128 ? static_cast<const void*>(numbers.data()) : bits.data();
      const std::vector<double> zeros(numbers.size());
      const detail::Array loaded = split(type, zeros.data(), 0);
      // A list of parameters goes by the array's own type.
      using Any = Tensor<int, Shape<dyn, dyn>, Plane, Replicate, Replicate>;
      const Checkpoint checkpoint(mesh, folder / std::to_string(int(type)));
      checkpoint.save(std::vector{Any(split(type, data, 1))});
      checkpoint.load(std::vector{Any(detail::Array(loaded))});
      CHECK(bytes_of(loaded) == bytes_of(split(type, data, 0)));
      if (type == DType::c128) CHECK(stored(checkpoint.model_file(), "0", {70, 3, 2}) == numbers);
    }
  });
}

TEST_CASE("SafetensorsWriter copies stored tensors of any type, and replaces a link rather than its target") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    const std::string base =
        io_fixtures::safetensors_bytes(R"({"mask":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]},)"
                                       R"("count":{"dtype":"I64","shape":[],"data_offsets":[3,11]}})",
                                       "abc12345678");
    on_first(mesh, [&] {
      overwrite(folder / "base", base);
      fs::create_symlink("base", folder / "link");
    });
    const Safetensors files(folder / "link");
    SafetensorsWriter writer(mesh);
    writer.copy("new.mask", files, "mask");
    writer.copy("count", files, "count");
    writer.add("w", place<Matrix<S0, R>>(mesh, pattern({3, 1}, 0)));
    // The second time, the name of the source leads to the first result.
    for (int round = 0; round < 2; ++round) writer.write(folder / "link");

    CHECK(bytes_in(folder / "base") == base);
    const detail::TensorFiles written(folder / "link");
    const auto copied = [&](const char* name) {
      const detail::StoredTensor& tensor = written.entry(name);
      return std::string(tensor.dtype.name) + detail::list_text(tensor.shape) +
             detail::InputFile(tensor.file).read_text(tensor.position, tensor.bytes);
    };
    CHECK(copied("new.mask") == "BOOL[3]abc");
    CHECK(copied("count") == "I64[]12345678");
    CHECK(stored(folder / "link", "w", {3, 1}) == pattern({3, 1}, 0).values);

    if (mesh.rank() == 1) writer.copy("more", files, "mask");
    expect_error([&] { writer.write(folder / "link"); }, {"the same copied tensors"});
  });
}

TEST_CASE("writing a file removes what a killed write of it left, and leaves a write that is under way alone") {
  const io_fixtures::ScratchFolder folder;
  const float value = 1;
  const auto write = [&] { save(folder / "out", {{"x", View{&value, Shape<1>{}}}}); };
  std::string temporary;
  {
    const detail::ReplacementFile rival(folder / "out");
    temporary = rival.temporary_path();
    write();
    CHECK(fs::exists(temporary));
  }
  for (const char* ending : {"", ".lock"}) overwrite(temporary + ending, "left by a kill");
  write();
  CHECK(names_in(folder.path()) == std::set<std::string>{"out"});
}

}  // namespace

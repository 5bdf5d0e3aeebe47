// Boxes of stored tensors are read exactly, and every kind of damaged file or index is refused on opening.
#include "typeshard/io/tensor_files.hpp"

#include <sys/stat.h>

#include <cstdint>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "fixtures.hpp"

namespace {

using namespace io_fixtures;
using typeshard::Index;
using typeshard::detail::TensorFiles;
using Sizes = std::vector<Index>;

std::vector<float> ramp(std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

template <typeshard::Element T>
std::vector<T> read_box(const TensorFiles& files, const Sizes& shape, const Sizes& offset, const Sizes& extent) {
  std::vector<T> out(static_cast<std::size_t>(typeshard::detail::checked_element_count(extent).value_or(0)));
  files.read("w", shape, offset, extent, out.data());
  return out;
}

template <typeshard::Element T>
std::vector<T> read_whole(const std::string& dtype, const std::string& stored, const std::string& data,
                          const Sizes& shape) {
  const ScratchFolder folder;
  const TensorFiles files(folder.write("a.safetensors", one_tensor_file("w", dtype, stored, data)));
  return read_box<T>(files, shape, Sizes(shape.size()), shape);
}

void check_refused(const std::string& bytes, std::string_view first, std::string_view second = "") {
  const ScratchFolder folder;
  check_error([&] { TensorFiles(folder.write("bad.safetensors", bytes)); }, {"bad.safetensors", first, second});
}

std::string bytes_entry(const std::string& name, int begin, int end) {
  return '"' + name + R"(":{"dtype":"U8","shape":[)" + std::to_string(end - begin) + R"(],"data_offsets":[)" +
         std::to_string(begin) + ',' + std::to_string(end) + "]}";
}

TEST_CASE("every box of a stored tensor is read, with no other byte") {
  const ScratchFolder folder;
  const TensorFiles files(folder.write("a.safetensors", one_tensor_file("w", "F32", "[6,4]", bytes_of(ramp(24)))));
  const Sizes shape{2, 3, 4};
  // Each code gives every dimension a begin and an end from 0 to 4.
  for (Index code = 0; code < 15625; ++code) {
    const Sizes begin{code % 5, code / 5 % 5, code / 25 % 5};
    const Sizes end{code / 125 % 5, code / 625 % 5, code / 3125};
    const Sizes extent{end[0] - begin[0], end[1] - begin[1], end[2] - begin[2]};
    if (extent[0] < 0 || extent[1] < 0 || extent[2] < 0 || end[0] > 2 || end[1] > 3) continue;
    std::vector<float> expected;
    for (Index i = begin[0]; i < end[0]; ++i) {
      for (Index j = begin[1]; j < end[1]; ++j) {
        for (Index k = begin[2]; k < end[2]; ++k) expected.push_back(static_cast<float>(i * 12 + j * 4 + k));
      }
    }
    const Index before = files.bytes_read();
    CHECK(read_box<float>(files, shape, begin, extent) == expected);
    CHECK(read_box<double>(files, shape, begin, extent) == std::vector<double>(expected.begin(), expected.end()));
    CHECK(files.bytes_read() - before == 8 * std::ssize(expected));
  }
  check_error([&] { read_box<float>(files, shape, {1, 0, 0}, {2, 3, 4}); },
              {"'w'", "no box of [2, 3, 4] at [1, 0, 0]"});
  check_error([&] { read_box<float>(files, shape, {-1, 0, 0}, {1, 3, 4}); }, {"no box"});
  check_error([&] { read_box<float>(files, shape, {0, 0}, {1, 3}); }, {"no box"});
}

TEST_CASE("adjacent rows of a box are one read") {
  typeshard::detail::StoredTensor tensor;
  tensor.shape = {4, 5, 6};
  const Sizes origin{0, 0, 0};
  const auto reads = [&](const Sizes& extent) {
    return typeshard::detail::runs_of(tensor, tensor.shape, origin, extent).count;
  };
  CHECK(reads({2, 5, 6}) == 1);
  CHECK(reads({3, 2, 6}) == 3);
  CHECK(reads({3, 2, 5}) == 6);
}

TEST_CASE("a logical shape may split stored dimensions, and nothing else") {
  const std::string data = bytes_of(ramp(32));
  for (const Sizes& shape : {Sizes{8, 4}, Sizes{2, 4, 4}, Sizes{8, 2, 2}, Sizes{1, 8, 1, 4, 1}}) {
    CHECK(read_whole<float>("F32", "[8,4]", data, shape) == ramp(32));
  }
  for (const Sizes& shape : {Sizes{4, 8}, Sizes{32}, Sizes{2, 8, 2}, Sizes{8, 4, 2}, Sizes{}, Sizes{-2, -4, 4},
                             Sizes{INT64_MAX, INT64_MAX}}) {
    check_error([&] { read_whole<float>("F32", "[8,4]", data, shape); },
                {"a.safetensors", "'w'", "[8, 4]", typeshard::detail::list_text(shape)});
  }
  check_error([&] { read_whole<float>("F32", "[1,32]", data, {32, 1}); }, {"[1, 32]"});
  CHECK(read_whole<float>("F32", "[]", bytes_of<float>({7}), {}) == std::vector<float>{7});
  CHECK(read_whole<float>("F32", "[0,6]", "", {0, 3, 6}).empty());
  check_error([&] { read_whole<float>("F32", "[0,6]", "", {6, 0}); }, {"[0, 6]"});
}

TEST_CASE("stored elements convert within their kind") {
  const std::vector<float> expected{1, -2.5};
  CHECK(read_whole<float>("BF16", "[2]", bytes_of<std::uint16_t>({0x3f80, 0xc020}), {2}) == expected);
  CHECK(read_whole<float>("F16", "[2]", bytes_of<std::uint16_t>({0x3c00, 0xc100}), {2}) == expected);
  CHECK(read_whole<float>("F64", "[2]", bytes_of<double>({1, -2.5}), {2}) == expected);
  CHECK(read_whole<typeshard::bf16>("F16", "[1]", bytes_of<std::uint16_t>({0xc100}), {1})[0].bits == 0xc020);
  CHECK(read_whole<std::int32_t>("I8", "[1]", "\xfe", {1})[0] == -2);
  CHECK(read_whole<std::int32_t>("U8", "[1]", "\xfe", {1})[0] == 254);
  CHECK(read_whole<std::int32_t>("I64", "[1]", bytes_of<Index>({INT32_MIN}), {1})[0] == INT32_MIN);

  const std::vector<float> longer_than_a_chunk = ramp(70'001);
  CHECK(read_whole<double>("F32", "[70001]", bytes_of(longer_than_a_chunk), {70'001}) ==
        std::vector<double>(longer_than_a_chunk.begin(), longer_than_a_chunk.end()));

  const std::string minus_one = bytes_of<Index>({-1});
  check_error([&] { read_whole<std::int32_t>("I64", "[1]", bytes_of<Index>({2147483648}), {1}); },
              {"'w'", "2147483648", "int32"});
  check_error([&] { read_whole<std::uint64_t>("I64", "[1]", minus_one, {1}); }, {"-1", "uint64"});
  check_error([&] { read_whole<Index>("U64", "[1]", minus_one, {1}); }, {"18446744073709551615"});
  check_error([&] { read_whole<float>("I64", "[1]", minus_one, {1}); }, {"I64", "as float"});
  check_error([&] { read_whole<Index>("F64", "[1]", minus_one, {1}); }, {"F64", "as int64"});
  check_error([&] { read_whole<Index>("BOOL", "[8]", minus_one, {8}); }, {"BOOL", "cannot be read"});
  check_error([&] { read_whole<float>("F4", "[16]", minus_one, {16}); }, {"F4", "cannot be read"});
}

TEST_CASE("a header may list tensors in any order, unaligned, with padding and empty ones") {
  const ScratchFolder folder;
  const std::string header = R"({"w":{"data_offsets":[3,7],"shape":[1],"dtype":"F32"},"__metadata__":{"a":"b"},)" +
                             bytes_entry("z", 3, 3) + ',' + bytes_entry("x", 0, 3) + "}  ";
  const TensorFiles files(folder.write("a.safetensors", safetensors_bytes(header, "abc" + bytes_of<float>({5}))));
  CHECK(files.names() == std::vector<std::string>{"w", "x", "z"});
  CHECK(std::string(files.entry("x").dtype.name) == "U8");
  CHECK(files.entry("x").shape == Sizes{3});
  CHECK(read_box<float>(files, {1}, {0}, {1})[0] == 5);
}

TEST_CASE("a file cut at any byte is refused as truncated") {
  const std::string whole = one_tensor_file("w", "F32", "[2]", bytes_of(ramp(2)));
  for (std::size_t size = 0; size < whole.size(); ++size) check_refused(whole.substr(0, size), "truncated");
  check_refused(whole.substr(0, whole.size() - 1), "'w'", "ends at byte 8 of the data, but the file has 7");
}

TEST_CASE("tensors must cover a file's data exactly") {
  const auto pair = [](const std::string& second, std::size_t size) {
    return safetensors_bytes('{' + bytes_entry("a", 0, 4) + ',' + second + '}', std::string(size, 'x'));
  };
  check_refused(pair(bytes_entry("b", 3, 8), 8), "'b' overlaps 'a'", "expected 4");
  check_refused(pair(bytes_entry("b", 5, 8), 8), "'b' leaves a gap", "expected 4");
  check_refused(pair(bytes_entry("b", 4, 8), 10), "2 trailing bytes", "'b'");
  check_refused(pair(bytes_entry("a", 0, 4), 4), "'a' appears twice");
  check_refused(safetensors_bytes('{' + bytes_entry("a", 1, 4) + '}', "abcd"), "'a' leaves a gap");
  check_refused(safetensors_bytes("{}", "x"), "1 trailing bytes");
}

TEST_CASE("a malformed header entry is refused with what was expected") {
  check_refused(one_tensor_file("w", "F32", "[3]", "abcd"), "'w'", "12 bytes, for F32 [3]");
  check_refused(one_tensor_file("w", "F33", "[1]", "abcd"), "'w'", "F33");
  check_refused(one_tensor_file("w", "F4", "[3]", "a"), "'w'", "whole number of bytes");
  check_refused(one_tensor_file("w", "U8", "[4294967296,4294967296]", ""), "'w'", "overflow");
  for (const char* shape : {"[-1]", "[1.0]", "1", R"(["1"])", "[[1]]", "[18446744073709551615]"}) {
    check_refused(one_tensor_file("w", "U8", shape, "a"), "'w'", "for 'shape'");
  }
  for (const std::string range : {"[1,0]", "[1]", "[0,1,2]", "null"}) {
    check_refused(safetensors_bytes(R"({"w":{"dtype":"U8","shape":[1],"data_offsets":)" + range + "}}", "a"), range,
                  "[begin, end]");
  }
  check_refused(safetensors_bytes(R"({"w":7})"), "'w'", "nothing for 'dtype'");
  check_refused(safetensors_bytes(R"({"__metadata__":{"a":1}})"), "strings to strings");
  check_refused(one_tensor_file("\xff", "U8", "[1]", "a"), "UTF-8");
  check_refused(safetensors_bytes(R"({"w":)" + std::string(100'000, '[')), "more than 64 deep");
}

TEST_CASE("what is not a safetensors file is named for what it is") {
  check_refused("version 1\noid sha256:00\nsize 5\n", "Git LFS");
  check_refused("PK\3\4 and more", "zip archive");
  check_refused(safetensors_bytes(" {}"), "expected '{'");
  check_refused(bytes_of<std::uint64_t>({UINT64_MAX}) + "{}", "limit is 100000000");

  const ScratchFolder folder;
  REQUIRE(::mkfifo((folder / "pipe").c_str(), 0600) == 0);
  check_error([&] { TensorFiles(folder / "pipe"); }, {"not a regular file"});
  check_error([&] { TensorFiles(folder / "absent"); }, {"absent", "No such file"});
  check_error([&] { TensorFiles{folder.path()}; }, {folder.path(), "neither model.safetensors nor"});
}

TEST_CASE("an index finds tensors through links, and must agree with its files") {
  const ScratchFolder folder;
  const std::string blob = folder.write("blobs/1", one_tensor_file("w", "F32", "[2]", bytes_of(ramp(2))));
  folder.write("model/two.safetensors", one_tensor_file("v", "U8", "[1]", "a"));
  std::filesystem::create_symlink("../blobs/1", folder / "model/one.safetensors");
  const auto open_with = [&](const std::string& file) {
    folder.write("model/model.safetensors.index.json", R"({"weight_map":{"v":"two.safetensors","w":)" + file + "}}");
    return TensorFiles(folder / "model");
  };

  const TensorFiles files = open_with(R"("one.safetensors")");
  CHECK(files.entry("v").file == folder / "model/two.safetensors");
  CHECK(read_box<float>(files, {2}, {0}, {2}) == ramp(2));
  CHECK(TensorFiles(folder / "model/model.safetensors.index.json").contains("w"));

  check_error([&] { open_with(R"("three.safetensors")"); }, {"index.json", "'w'", "three.safetensors", "not exist"});
  check_error([&] { open_with(R"("two.safetensors")"); }, {"index.json", "'w'", "two.safetensors", "not hold"});
  for (const std::string& outside :
       std::vector<std::string>{R"("../blobs/1")", R"("a/../../blobs/1")", '"' + blob + '"', R"("")", "3"}) {
    check_error([&] { open_with(outside); }, {"index.json", "'w'", outside, "index's folder"});
  }
  check_error([&] { TensorFiles(folder.write("config.json", "{}")); }, {"config.json", "weight_map"});
}

TEST_CASE("a missing tensor comes with the nearest names") {
  const ScratchFolder folder;
  std::string header;
  for (const char* name : {"bias", "h.1.mlp.weight", "h.1.norm.weight", "transformer.h.0.mlp.weight"}) {
    header += (header.empty() ? '{' : ',') + bytes_entry(name, 0, 0);
  }
  folder.write("model.safetensors", safetensors_bytes(header + '}'));
  const TensorFiles files(folder.path());
  CHECK_FALSE(files.contains("h.0.mlp.weight"));
  check_error([&] { files.entry("h.0.mlp.weight"); },
              {"model.safetensors", "'h.0.mlp.weight' is missing",
               "'transformer.h.0.mlp.weight', 'h.1.mlp.weight', 'h.1.norm.weight'"});
}

TEST_CASE("a file that changes after opening is not read by its old header") {
  const ScratchFolder folder;
  const TensorFiles files(folder.write("a.safetensors", one_tensor_file("w", "F32", "[2]", bytes_of(ramp(2)))));
  folder.write("a.safetensors", one_tensor_file("w", "F32", "[3]", bytes_of(ramp(3))));
  check_error([&] { read_box<float>(files, {2}, {0}, {2}); }, {"'w'", "has changed"});
}

TEST_CASE("threads read their own pieces of one TensorFiles") {
  const ScratchFolder folder;
  const TensorFiles files(folder.write("a.safetensors", one_tensor_file("w", "F32", "[800]", bytes_of(ramp(800)))));
  std::vector<float> whole(800);
  std::vector<std::thread> threads(8);
  Index next = 0;
  for (std::thread& thread : threads) {
    thread = std::thread(
        [&, begin = 100 * next++] { files.read("w", Sizes{800}, Sizes{begin}, Sizes{100}, whole.data() + begin); });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(whole == ramp(800));
  CHECK(files.bytes_read() == 3200);
}

}  // namespace

// GGUF metadata and tensors are read exactly, and every kind of damaged file or split is refused on opening.
#include "typeshard/io/gguf.hpp"

#include <cstdint>
#include <string>
#include <vector>

#include "fixtures.hpp"

namespace {

using namespace io_fixtures;
using typeshard::Gguf;
using typeshard::Index;
using Strings = std::vector<std::string>;

std::string u32(std::uint32_t value) { return bytes_of<std::uint32_t>({value}); }
std::string u64(std::uint64_t value) { return bytes_of<std::uint64_t>({value}); }
std::string text(const std::string& value) { return u64(value.size()) + value; }
std::string key(const std::string& name, std::uint32_t type, const std::string& value) {
  return text(name) + u32(type) + value;
}

std::string tensor(const std::string& name, const std::vector<std::uint64_t>& extents, std::uint32_t type,
                   std::uint64_t offset = 0) {
  return text(name) + u32(static_cast<std::uint32_t>(extents.size())) + bytes_of(extents) + u32(type) + u64(offset);
}

std::string file(const Strings& keys, const Strings& tensors = {}, const std::string& data = "",
                 std::size_t alignment = 32) {
  std::string bytes = "GGUF" + u32(3) + u64(tensors.size()) + u64(keys.size());
  for (const std::string& entry : keys) bytes += entry;
  for (const std::string& entry : tensors) bytes += entry;
  bytes.resize((bytes.size() + alignment - 1) / alignment * alignment);
  return bytes + data;
}

void check_refused(const std::string& bytes, std::initializer_list<std::string_view> parts) {
  const ScratchFolder folder;
  check_error([&] { const Gguf open(folder.write("a.gguf", bytes)); }, parts);
}

TEST_CASE("GGUF metadata is read as any type that holds it") {
  const ScratchFolder folder;
  std::string words;
  for (int i = 0; i < 20000; ++i) words += text(std::to_string(i));
  const Gguf open(folder.write(
      "a.gguf", file({key("words", 9, u32(8) + u64(20000) + words), key("i8", 1, "\xfe"), key("u32", 4, u32(70000)),
                      key("u64", 10, u64(UINT64_MAX)), key("f32", 6, bytes_of<float>({0.5F})), key("yes", 7, "\1"),
                      key("f64", 12, bytes_of<double>({0.1})), key("name", 8, text("llama")),
                      key("list", 9, u32(3) + u64(2) + bytes_of<std::int16_t>({-3, 4}))})));
  CHECK(open.keys() == Strings{"f32", "f64", "i8", "list", "name", "u32", "u64", "words", "yes"});
  CHECK((open.has("i8") && !open.has("i9") && open.get<bool>("yes")));
  CHECK(open.get<int>("i8") == -2);
  CHECK(open.get<double>("u32") == 70000);
  CHECK(open.get<std::uint64_t>("u64") == UINT64_MAX);
  CHECK(open.get<double>("f32") == 0.5);
  CHECK(open.get<double>("f64") == 0.1);
  CHECK(open.get<std::string>("name", "") == "llama");
  CHECK(open.get("absent", 7) == 7);
  CHECK(open.get<std::vector<Index>>("list") == std::vector<Index>{-3, 4});
  CHECK(open.get<Strings>("words").back() == "19999");

  check_error([&] { open.get<int>("absent"); }, {"a.gguf: key 'absent' is missing"});
  check_error([&] { open.get("f32", 0); }, {"key 'f32' is of type FLOAT32; expected an integer type"});
  check_error([&] { open.get<int>("list"); }, {"key 'list' is an array of INT16; expected an integer type"});
  check_error([&] { open.get<Strings>("name"); }, {"key 'name'", "expected an array of STRING"});
  check_error([&] { open.get<Index>("u64"); }, {"key 'u64' holds 18446744073709551615", "out of range"});
  check_error([&] { open.get<std::uint64_t>("i8"); }, {"key 'i8' holds -2"});
}

TEST_CASE("GGUF tensors have PyTorch's shapes, and quantised ones are read as bytes") {
  const ScratchFolder folder;
  std::string data = bytes_of<float>({1, 2, 3, 4, 5, 6});
  data.resize(256);
  std::string bytes =
      file({key("general.alignment", 4, u32(256))}, {tensor("w", {3, 2}, 0), tensor("q", {32, 2}, 2, 256)},
           data + std::string(18, 'a') + std::string(18, 'b'), 256);
  bytes[4] = 2;
  const Gguf open(folder.write("a.gguf", bytes));
  CHECK(open.names() == Strings{"q", "w"});
  CHECK(open.shape("w") == std::vector<Index>{2, 3});
  CHECK(open.rows<float>("w", 1, 1) == std::vector<float>{4, 5, 6});
  CHECK(open.element("q") == "Q4_0");
  check_error([&] { open.rows<float>("q", 0, 1); }, {"tensor 'q' is stored as Q4_0"});

  std::string read(4, ' ');
  const auto& stored = files_of(open).entry("q");
  files_of(open).read_bytes(stored, {2, 2, [](Index run) { return 16 + 18 * run; }}, read.data());
  CHECK(read == "aabb");
  CHECK(stored.bytes == 36);
  CHECK(open.bytes_read() == 12 + 4);
}

TEST_CASE("a damaged GGUF header is refused") {
  const std::string start = "GGUF" + u32(3);
  const std::string data(64, '\0');
  const std::uint64_t huge = std::uint64_t{1} << 62;
  check_refused("", {"a.gguf: is not a GGUF file"});
  check_refused("version https://git-lfs.github.com/spec/v1\noid sha256:0", {"Git LFS pointer"});
  check_refused("GGUF" + u32(1), {"version 1; expected 2 or 3"});
  check_refused("GGUF" + u32(3U << 24U), {"big-endian"});
  check_refused(start + u64(huge), {"4611686018427387904 tensors, but the limit is 65536"});
  check_refused(start + u64(0) + u64(100), {"truncated", "100 keys, but only 0 bytes follow"});
  check_refused(file({u64(65536) + data}), {"the name of the key at byte 24", "the limit is 65535"});
  check_refused(file({key("k", 8, u64(huge))}), {"key 'k'", "bytes in a string, but the limit is"});
  check_refused(file({key("k", 9, u32(10) + u64(huge))}), {"key 'k'", "elements, but the limit is"});
  check_refused(file({key("k", 9, u32(8) + u64(1000))}), {"key 'k' is truncated"});
  check_refused(file({key("k", 9, u32(9) + u64(0))}), {"key 'k' is an array of arrays"});
  check_refused(file({key("k", 13, "")}), {"key 'k' has the unknown value type 13"});
  check_refused(file({key("k", 0, "a"), key("k", 0, "a")}), {"key 'k' appears twice"});
  check_refused(file({key("general.alignment", 4, u32(0))}), {"'general.alignment' is 0; expected a power of two"});
  check_refused(file({}, {tensor(std::string(256, 'w'), {}, 0)}), {"the name of the tensor", "the limit is 255"});
  check_refused(file({}, {tensor("w", {1, 1, 1, 1, 1}, 0)}), {"tensor 'w'", "5 dimensions"});
  check_refused(file({}, {tensor("w", {huge, 4}, 0)}), {"tensor 'w'", "overflows"});
  check_refused(file({}, {tensor("w", {UINT64_MAX}, 0)}), {"tensor 'w'", "overflows"});
  check_refused(file({}, {tensor("w", {1}, 0, 2 * huge)}), {"tensor 'w'", "overflows"});
  check_refused(file({}, {tensor("w", {32}, 4)}), {"tensor 'w' has the unknown ggml type 4"});
  check_refused(file({}, {tensor("w", {128, 2}, 12)}), {"[2, 128], whose rows are not whole Q4_K blocks of 256"});
  check_refused(file({}, {tensor("w", {1}, 0, 4)}, data), {"tensor 'w'", "multiple of the alignment, 32"});
  check_refused(file({}, {tensor("w", {1}, 0), tensor("w", {1}, 0, 32)}, data), {"tensor 'w' appears twice"});
  check_refused(file({}, {tensor("w", {9}, 0), tensor("x", {1}, 0, 32)}, data), {"tensor 'x' overlaps 'w'"});

  const std::string whole = file({key("k", 9, u32(8) + u64(1) + text("a"))}, {tensor("w", {2}, 0)}, u64(0));
  for (std::size_t size = 4; size < whole.size(); ++size) check_refused(whole.substr(0, size), {"is truncated"});
}

TEST_CASE("any part of a split GGUF file opens them all") {
  const ScratchFolder folder;
  const auto part = [](std::uint32_t number, const std::string& name, std::uint32_t total = 2) {
    return file({key("split.no", 4, u32(number)), key("split.count", 4, u32(2)),
                 key("split.tensors.count", 5, u32(total)), key("name", 8, text(name))},
                {tensor(name, {1}, 26)}, u32(number));
  };
  const std::string first = folder.write("m-00001-of-00002.gguf", part(0, "a"));
  const auto with_second = [&](const std::string& bytes) { return Gguf(folder.write("m-00002-of-00002.gguf", bytes)); };
  check_error([&] { const Gguf open(first); }, {"m-00002-of-00002.gguf: is missing: it is part 2 of 2"});

  const Gguf whole = with_second(part(1, "b"));
  CHECK(whole.get<std::string>("name") == "a");
  CHECK(whole.rows<int>("b", 0, 1)[0] == 1);
  CHECK(Gguf(first).names() == Strings{"a", "b"});

  check_error([&] { with_second(part(0, "b")); }, {"part 1 of 2", "ends in -00001-of-00002.gguf"});
  check_error([&] { const Gguf open(first); }, {"m-00002-of-00002.gguf: key 'split.no' is 0; expected 1"});
  check_error([&] { with_second(part(1, "a")); }, {"tensor 'a' is also in", "m-00001-of-00002.gguf"});
  check_error([&] { with_second(part(1, "b", 3)); }, {"key 'split.tensors.count' is 2; expected 3"});
  folder.write("m-00001-of-00002.gguf", part(0, "a", 3));
  check_error([&] { const Gguf open(first); }, {"is 3, but the parts hold 2 tensors"});
}

}  // namespace

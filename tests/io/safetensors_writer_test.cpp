// The writer lays files out as the format says, and leaves the old file alone when it fails.
#include "typeshard/io/safetensors_writer.hpp"

#include <sys/resource.h>

#include <csignal>
#include <string>
#include <vector>

#include "fixtures.hpp"

namespace {

using namespace io_fixtures;
using typeshard::Index;
using typeshard::detail::DType;
using typeshard::detail::write_safetensors;
using Tensors = std::vector<typeshard::detail::TensorToWrite>;

std::ptrdiff_t count_files(const ScratchFolder& folder) {
  return std::distance(std::filesystem::directory_iterator(folder.path()), {});
}

TEST_CASE("a written file has escaped names, a padded header and wide types first") {
  const ScratchFolder folder;
  const std::vector<std::uint16_t> halves{1, 2, 3};
  const std::vector<Index> scalar{-9};
  write_safetensors(folder / "out", Tensors{{"a\"\\\n", DType::bf16, {3, 1}, halves.data()},
                                            {"b", DType::i64, {}, scalar.data()},
                                            {"c", DType::f32, {0}, nullptr}});
  std::string header = R"({"__metadata__":{"format":"pt"},)"
                       R"("a\"\\\n":{"data_offsets":[8,14],"dtype":"BF16","shape":[3,1]},)"
                       R"("b":{"data_offsets":[0,8],"dtype":"I64","shape":[]},)"
                       R"("c":{"data_offsets":[8,8],"dtype":"F32","shape":[0]}})";
  while (header.size() % 8 != 0) header += ' ';
  CHECK(folder.read("out") == safetensors_bytes(header, bytes_of(scalar) + bytes_of(halves)));
  CHECK(count_files(folder) == 1);
}

TEST_CASE("a link is replaced, and its target is left alone") {
  const ScratchFolder folder;
  std::filesystem::create_symlink(folder.write("target", "old"), folder / "link");
  write_safetensors(folder / "link", Tensors{});
  CHECK(folder.read("target") == "old");
  CHECK(folder.read("link") == safetensors_bytes(R"({"__metadata__":{"format":"pt"}})"));
}

TEST_CASE("the writer refuses what no reader could open") {
  const ScratchFolder folder;
  const float value = 1;
  const auto check_refused = [&](const Tensors& tensors, std::string_view cause) {
    check_error([&] { write_safetensors(folder / "out", tensors); }, {folder / "out", cause});
  };
  check_refused({{"a", DType::f32, {}, &value}, {"a", DType::i32, {}, &value}}, "already taken");
  check_refused({{"__metadata__", DType::f32, {}, &value}}, "already taken");
  check_refused({{"\xff", DType::f32, {}, &value}}, "not UTF-8");
  check_refused({{"a", DType::f32, {-1}, &value}}, "[-1]");
  check_refused({{"a", DType::f32, {INT64_MAX, 2}, &value}}, "shape");
  check_refused({{"a", DType::f32, {1}, nullptr}}, "no data");
  check_error([&] { write_safetensors(folder / "absent/out", Tensors{}); }, {"absent/out", "No such file"});
  check_error([&] { write_safetensors(folder.path(), Tensors{}); }, {"not a regular file"});
  CHECK(count_files(folder) == 0);
}

TEST_CASE("a write that runs out of room is reported and keeps the old file") {
  const ScratchFolder folder;
  const std::string file = folder.write("out", "old");
  const std::vector<float> values(1 << 20);

  // A limit on file size fails a write part-way, as a full disk does.
  rlimit before{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &before) == 0);
  const rlimit small{1 << 20, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &small) == 0);
  check_error([&] { write_safetensors(file, Tensors{{"a", DType::f32, {1 << 20}, values.data()}}); },
              {file, "cannot be written"});
  ::setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  CHECK(folder.read("out") == "old");
  CHECK(count_files(folder) == 1);
}

}  // namespace

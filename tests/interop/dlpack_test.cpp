// Pieces go in and out through DLPack without a copy, and every deleter is called exactly once.
#include <doctest/doctest.h>

#if __has_include(<dlpack/dlpack.h>)

#include <complex>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "interop/producer.hpp"
#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using namespace support;

using Floats = std::vector<float>;
using Longs = std::vector<std::int64_t>;
using Sides = Shape<dyn, dyn>;
using Rows = Tensor<float, Sides, Line, Shard<0>>;
using Newest = detail::dlpack::Newest;

Floats counted(Index count, float first = 0) {
  Floats values(detail::to_size(count));
  std::iota(values.begin(), values.end(), first);
  return values;
}

Rows counting(const Line& mesh, Index rows, Index columns) {
  return tabulate<Shard<0>>(mesh, Sides{rows, columns}, [=](Index i, Index j) { return float(i * columns + j); });
}

// 5 rows over 4 ranks are 2, 2, 1 and none.
template <class Managed>
void check_import() {
  launch<Line>({4}, [](const Line& mesh) {
    const Index rows = local_shape<Shard<0>>(mesh, Sides{5, 3}).size() / 3;
    Floats own = counted(rows * 3, float(6 * mesh.rank()));
    Producer<Managed> producer(own.data(), {rows, 3});
    Rows x = from_dlpack<float, Shard<0>>(mesh, Sides{5, 3}, &producer.managed);
    CHECK(x.local().data() == own.data());
    CHECK(to_vector(x) == counted(15));

    redistribute_into(
        x, redistribute<Replicate>(tabulate<Shard<0>>(mesh, Sides{5, 3}, [](Index, Index) { return 7.0F; })));
    CHECK(own == Floats(own.size(), 7));

    auto moving = start_redistribute<Replicate>(x.run_check(false));
    x = {};
    CHECK(producer.deletions == 0);
    CHECK(to_vector(moving.wait()) == Floats(15, 7));
    CHECK(producer.deletions == 1);
  });
}

template <class Managed>
void check_export() {
  launch<Line>({4}, [](const Line& mesh) {
    Rows x = counting(mesh, 5, 3);
    const float* memory = x.local().data();
    const Index rows = x.local().size() / 3;
    auto* managed = to_dlpack<Managed>(x);
    const DLTensor& piece = managed->dl_tensor;
    CHECK(piece.data == (rows > 0 ? memory : nullptr));
    CHECK(piece.device.device_type == kDLCPU);
    CHECK(piece.byte_offset == 0);
    CHECK(Longs(piece.shape, piece.shape + piece.ndim) == Longs{rows, 3});
    CHECK(Longs(piece.strides, piece.strides + piece.ndim) == Longs{3, 1});

    const Rows before = redistribute<Shard<0>>(x);
    std::fill_n(static_cast<float*>(piece.data), rows * 3, 7.0F);
    CHECK(to_vector(x) == Floats(15, 7));
    CHECK(to_vector(before) == counted(15));

    x = {};
    CHECK(mesh.memory().bytes_in_use == 2 * rows * 12);
    managed->deleter(managed);
    CHECK(mesh.memory().bytes_in_use == rows * 12);
  });
}

TEST_CASE("bool, small integers and complex numbers go out and in under DLPack's own codes") {
  launch<Line>({2}, [](const Line& mesh) {
    const auto check = [&]<class T>(T value, int code) {
      Newest* managed = to_dlpack(tabulate<Shard<0>>(mesh, Shape<3>{}, [=](Index) { return value; }));
      CHECK(int{managed->dl_tensor.dtype.code} == code);
      CHECK(managed->dl_tensor.dtype.bits == 8 * sizeof(T));
      CHECK(to_vector(from_dlpack<T, Shard<0>>(mesh, Shape<3>{}, managed)) == std::vector<T>(3, value));
    };
    check(true, 6);
    check(std::int8_t{-3}, kDLInt);
    check(std::uint16_t{9}, kDLUInt);
    check(std::complex<double>(1, 2), kDLComplex);
  });
}

TEST_CASE("a tensor takes DLPack memory over, until its last transfer has ended") {
  check_import<Newest>();
  check_import<DLManagedTensor>();
}

TEST_CASE("an exported piece is the tensor's own memory, and outlives the tensor") {
  check_export<Newest>();
  check_export<DLManagedTensor>();
}

template <class T>
void check_element(const Line& mesh, int code, int bits) {
  const auto x = zeros<T, Partial<>>(mesh, Shape<>{});
  Newest* managed = to_dlpack(x);
  CHECK(managed->dl_tensor.ndim == 0);
  CHECK(managed->dl_tensor.dtype.code == code);
  CHECK(managed->dl_tensor.dtype.bits == bits);
  CHECK(managed->dl_tensor.dtype.lanes == 1);
  CHECK(from_dlpack<T, Partial<>>(mesh, Shape<>{}, managed).local().data() == x.local().data());
}

TEST_CASE("every element type has DLPack's code, and comes back") {
  launch<Line>({1}, [](const Line& mesh) {
    check_element<float>(mesh, 2, 32);
    check_element<double>(mesh, 2, 64);
    check_element<f16>(mesh, 2, 16);
    check_element<bf16>(mesh, 4, 16);
    check_element<std::int32_t>(mesh, 0, 32);
    check_element<std::int64_t>(mesh, 0, 64);
    check_element<std::uint32_t>(mesh, 1, 32);
    check_element<std::uint64_t>(mesh, 1, 64);
    CHECK(mesh.memory().bytes_in_use == 0);
  });
}

TEST_CASE("offsets, unused strides, pinned memory and a missing deleter are accepted") {
  launch<Line>({1}, [](const Line& mesh) {
    Floats memory = counted(8);
    const auto accepted = [&](Longs shape, Longs strides) {
      Producer<> producer(memory.data(), shape);
      producer.set_strides(std::move(strides));
      producer.tensor.byte_offset = 4;
      producer.tensor.device.device_type = kDLCUDAHost;
      return to_vector(from_dlpack<float, Shard<0>>(mesh, Sides{shape[0], shape[1]}, &producer.managed));
    };
    CHECK(accepted({2, 3}, {3, 1}) == counted(6, 1));
    CHECK(accepted({2, 3}, {1, 2}) == Floats{1, 3, 5, 2, 4, 6});
    CHECK(accepted({2, 2}, {4, 1}) == Floats{1, 2, 5, 6});
    CHECK(accepted({1, 3}, {0, 1}) == counted(3, 1));
    CHECK(accepted({3, 1}, {1, -9}) == counted(3, 1));
    CHECK(accepted({3, 0}, {5, 7}).empty());

    LocalTensor<float, LocalShape<dyn, 4>> tokens;
    {
      Producer<> producer(memory.data(), {2, 4});
      producer.managed.deleter = nullptr;
      tokens = from_dlpack<float>(mesh, LocalShape<dyn, 4>{2}, &producer.managed);
      producer.managed.deleter = [](Newest*) { FAIL_CHECK("the description was read after the call"); };
      CHECK(tokens.local().data() == memory.data());
      Newest* again = to_dlpack(tokens);
      CHECK(again->dl_tensor.data == memory.data());
      again->deleter(again);
      tokens = {};
    }
  });
}

TEST_CASE("memory that is not this rank's piece is refused, and released") {
  launch<Line>({2}, [](const Line& mesh) {
    Floats memory(16);
    const auto refused = [&](const char* words, const std::function<void(Producer<>&)>& spoil) {
      Producer<> producer(memory.data(), {2, 3});
      spoil(producer);
      const std::string message = error_of([&] { from_dlpack<float, Shard<0>>(mesh, Sides{4, 3}, &producer.managed); });
      CHECK_MESSAGE((mentions(message, words) && mentions(message, "in from_dlpack") && mentions(message, __FILE__)),
                    message);
      CHECK(producer.deletions == 1);
    };
    refused("not the size of this rank's piece", [](Producer<>& p) { p.shape[0] = 4; });
    refused("not the size of this rank's piece", [](Producer<>& p) { p.shape[1] = -1; });
    refused("wrong number of dimensions", [](Producer<>& p) { p.tensor.ndim = 70; });
    refused("null shape", [](Producer<>& p) { p.tensor.shape = nullptr; });
    refused("null pointer", [](Producer<>& p) { p.tensor.data = nullptr; });
    refused("extents [2, 3], strides [1, 1]", [](Producer<>& p) { p.set_strides({1, 1}); });
    refused("strides [0, 1]", [](Producer<>& p) { p.set_strides({0, 1}); });
    refused("strides [3, -1]", [](Producer<>& p) { p.set_strides({3, -1}); });
    refused("remainder 2, element size 4", [](Producer<>& p) { p.tensor.byte_offset = 6; });
    refused("given int32, expected float32", [](Producer<>& p) { p.tensor.dtype.code = kDLInt; });
    refused("given float64,", [](Producer<>& p) { p.tensor.dtype.bits = 64; });
    refused("given float32 x 4,", [](Producer<>& p) { p.tensor.dtype.lanes = 4; });
    refused("given type code 99", [](Producer<>& p) { p.tensor.dtype.code = 99; });
    refused("given cuda:1, expected cpu", [](Producer<>& p) { p.tensor.device = {kDLCUDA, 1}; });
    refused("given device type 8", [](Producer<>& p) { p.tensor.device = {kDLMetal, 0}; });
#ifdef DLPACK_MAJOR_VERSION
    refused("another major version", [](Producer<>& p) { p.managed.version.major = 2; });
#endif
    CHECK(mentions(error_of([&] { from_dlpack<float, Shard<0>>(mesh, Sides{4, 3}, static_cast<Newest*>(nullptr)); }),
                   "is null"));
    CHECK(mentions(error_of([] { static_cast<void>(to_dlpack(Rows())); }), "empty tensor handle"));
  });
}

TEST_CASE("a piece that one rank refuses releases the others, and their memory") {
  Floats memory(12);
  Producer<> producers[] = {{memory.data(), {2, 3}}, {memory.data() + 6, {3, 2}}};
  const std::string message = error_of([&] {
    launch<Line>({2}, [&](const Line& mesh) {
      to_vector(from_dlpack<float, Shard<0>>(mesh, Sides{4, 3}, &producers[mesh.rank()].managed));
    });
  });
  CHECK_MESSAGE(mentions(message, "on rank 1"), message);
  for (const Producer<>& producer : producers) CHECK(producer.deletions == 1);
}

TEST_CASE("either side may let go after the launch, on any thread") {
  Floats memory = counted(6);
  Producer<> producer(memory.data(), {2, 3});
  Rows imported;
  Newest* own = nullptr;
  Newest* passed_on = nullptr;
  launch<Line>({1}, [&](const Line& mesh) {
    imported = from_dlpack<float, Shard<0>>(mesh, Sides{2, 3}, &producer.managed);
    passed_on = to_dlpack(imported);
    own = to_dlpack(counting(mesh, 2, 3));
  });
  const auto* values = static_cast<const float*>(own->dl_tensor.data);
  CHECK(Floats(values, values + 6) == counted(6));
  std::thread([&] { own->deleter(own); }).join();
  imported = {};
  CHECK(producer.deletions == 0);
  std::thread([&] { passed_on->deleter(passed_on); }).join();
  CHECK(producer.deletions == 1);
}

TEST_CASE("a read-only export moves nothing, and a writable one changes no other value") {
  launch<Line>({1}, [](const Line& mesh) {
    const Rows x = counting(mesh, 2, 3);
    const Rows same = redistribute<Shard<0>>(x);
    Newest* read = to_dlpack(x, {.read_only = true});
    CHECK(read->dl_tensor.data == same.local().data());
    Newest* written = to_dlpack(x);
    *static_cast<float*>(written->dl_tensor.data) = 9;
    CHECK(x.local()[0] == 9);
    CHECK(same.local()[0] == 0);
    for (Newest* managed : {read, written}) managed->deleter(managed);
  });
}

TEST_CASE("memory that comes in read-only cannot be written, here or further on") {
  launch<Line>({1}, [](const Line& mesh) {
    Floats memory(6);
    Producer<DLManagedTensor> producer(memory.data(), {2, 3});
    const Rows x = from_dlpack<float, Shard<0>>(mesh, Sides{2, 3}, &producer.managed, {.read_only = true});
    CHECK(mentions(error_of([&] { x.mutable_local(); }), "const memory"));
    CHECK(mentions(error_of([&] { static_cast<void>(to_dlpack<DLManagedTensor>(x)); }), "no flag to say so"));
    auto* promised = to_dlpack<DLManagedTensor>(x, {.read_only = true});
    CHECK(promised->dl_tensor.data == memory.data());
    promised->deleter(promised);
#ifdef DLPACK_MAJOR_VERSION
    Newest* flagged = to_dlpack(x);
    CHECK(flagged->version.major == 1);
    CHECK(flagged->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
    const Rows back = from_dlpack<float, Shard<0>>(mesh, Sides{2, 3}, flagged);
    CHECK(mentions(error_of([&] { back.mutable_local(); }), "const memory"));
#endif
  });
}

#ifndef DLPACK_MAJOR_VERSION
TEST_CASE("versioned tensors, which need DLPack 1.0" * doctest::skip()) {}
#endif

}  // namespace

#else
TEST_CASE("DLPack, whose header is not installed" * doctest::skip()) {}
#endif

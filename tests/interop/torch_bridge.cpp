// The library that torch_test.py loads: it takes PyTorch's tensors as pieces, and hands pieces back.
#include <atomic>
#include <complex>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <typeshard/dlpack.hpp>

namespace {

using namespace typeshard;

struct tp : Axis<"tp"> {};
using Line = Mesh<Cpu, tp>;

std::atomic<int> blocks{0};

class CountingAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    ++blocks;
    return ::operator new(bytes, std::align_val_t{64});
  }
  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    --blocks;
    ::operator delete(data, std::align_val_t{64});
  }
};

// Gets a rank's exported columns, and the addresses at which the rank has its rows and its columns.
using Visit = void (*)(int rank, void* exported, const void* rows, const void* columns);

template <class T, class Managed>
void exchange(const Line& mesh, const Shape<dyn, dyn>& shape, void* piece, bool is_dense, Visit visit) {
  const auto rows = from_dlpack<T, Shard<0>>(mesh, shape, static_cast<Managed*>(piece));
  const auto columns = redistribute<Shard<1>>(rows);
  auto* exported = to_dlpack<Managed>(columns);
  visit(mesh.rank(), exported, is_dense ? rows.local().data() : nullptr, columns.local().data());
  redistribute_into(rows, columns);
}

template <class Managed>
constexpr decltype(&exchange<float, Managed>) exchanges[] = {exchange<float, Managed>,
                                                             exchange<double, Managed>,
                                                             exchange<bf16, Managed>,
                                                             exchange<f16, Managed>,
                                                             exchange<std::int32_t, Managed>,
                                                             exchange<std::int64_t, Managed>,
                                                             exchange<std::uint32_t, Managed>,
                                                             exchange<std::uint64_t, Managed>,
                                                             exchange<bool, Managed>,
                                                             exchange<std::int8_t, Managed>,
                                                             exchange<std::uint8_t, Managed>,
                                                             exchange<std::int16_t, Managed>,
                                                             exchange<std::uint16_t, Managed>,
                                                             exchange<std::complex<float>, Managed>,
                                                             exchange<std::complex<double>, Managed>};

}  // namespace

// Each rank takes its rows, shows its columns to `visit`, and then writes those back into the rows. Returns the error.
extern "C" const char* run(int type, bool is_versioned, Index rows, Index columns, int ranks, void** pieces,
                           bool is_dense, Visit visit) {
  static std::string error;
  const auto body = (is_versioned ? exchanges<detail::dlpack::Newest> : exchanges<DLManagedTensor>)[type];
  try {
    launch<Line>({ranks}, [&](const Line& mesh) {
      mesh.set_allocator(std::make_shared<CountingAllocator>());
      body(mesh, Shape<dyn, dyn>{rows, columns}, pieces[mesh.rank()], is_dense, visit);
    });
  } catch (const std::exception& failure) {
    error = failure.what();
    return error.c_str();
  }
  return "";
}

extern "C" int blocks_in_use() { return blocks; }
extern "C" bool has_versions() { return !std::same_as<detail::dlpack::Newest, DLManagedTensor>; }

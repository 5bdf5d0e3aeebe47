// Device memory, which host code cannot touch; pinned memory; and copies between them.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "machine.hpp"

using namespace doubles;

// What is freed serves the same pool at once, and another only when the free has run and the pool has been trimmed.
struct CUmemPoolHandle_st {
  int device;
  std::size_t in_use = 0;
  std::size_t being_freed = 0;
  std::size_t reserved = 0;
  bool keeps = true;
};

namespace doubles {
namespace {

constexpr std::size_t arena_bytes = std::size_t{64} << 30;
constexpr std::size_t device_bytes = std::size_t{2} << 30;
constexpr std::size_t alignment = 256;
// Reads as NaN, or as -1. Only the start of a large block gets it, so that its pages stay untouched.
constexpr int poison = 0xff;
constexpr std::size_t poisoned_bytes = std::size_t{256} << 10;
constexpr std::byte fence{0xa5};

struct Block {
  std::size_t bytes;
  int device;
  cudaMemPool_t pool;
  bool is_usable = false;
};

std::size_t room_for(std::size_t bytes) { return (bytes + 2 * alignment - 1) / alignment * alignment; }

std::byte* arena() {
  static void* const start = mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, "no address space for device memory");
  return static_cast<std::byte*>(start);
}

std::size_t arena_used = alignment;
std::size_t arena_open = 0;
int visitors = 0;
// Since the latest pool was made.
unsigned visits = 0;
std::map<const std::byte*, Block> blocks;
std::multimap<std::size_t, std::byte*> vacant;
std::map<int, std::size_t> reserved;
std::map<const std::byte*, std::size_t> pinned;

bool can_reach(int device, int peer) {
  return device != peer && device / settings().peer_group == peer / settings().peer_group;
}

bool is_on_device(const void* data) { return overlap(data, 1, arena(), arena_bytes); }

bool is_pinned(const void* data, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  auto found = pinned.upper_bound(first);
  if (found == pinned.begin()) return false;
  --found;
  return first + bytes <= found->first + found->second;
}

std::byte* take_room(std::size_t room) {
  if (const auto found = vacant.find(room); found != vacant.end()) return vacant.extract(found).mapped();
  require(arena_used + room <= arena_bytes, "the pretend GPUs are out of address space");
  return arena() + std::exchange(arena_used, arena_used + room);
}

// Every page in use makes a change of protection slower.
void drop_pages(std::byte* start, std::size_t bytes) {
  constexpr std::size_t page = std::size_t{64} << 10;
  const std::size_t skip = page - reinterpret_cast<std::uintptr_t>(start) % page;
  madvise(start + skip, (bytes - skip) / page * page, MADV_DONTNEED);
}

void reserve(CUmemPoolHandle_st& pool, std::size_t bytes) {
  reserved[pool.device] += bytes - std::exchange(pool.reserved, bytes);
}

cudaError_t allocate(void** data, std::size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  const int device = pool->device;
  require(!stream_of(stream).capture, "memory allocated in a capture belongs to the graph, which is not modelled");
  if (bytes > device_bytes - reserved[device] + pool->reserved - pool->in_use) return cudaErrorMemoryAllocation;
  pool->in_use += bytes;
  reserve(*pool, std::max(pool->reserved, pool->in_use));
  std::byte* start = take_room(room_for(bytes));
  blocks[start] = {bytes, device, pool};
  admit(start);
  submit(stream, [start, bytes] {
    blocks.at(start).is_usable = true;
    std::memset(start, poison, std::min(bytes, poisoned_bytes));
    std::fill(start + bytes, start + room_for(bytes), fence);
  });
  *data = start;
  return cudaSuccess;
}

void copy_between_devices(void* to, int to_device, const void* from, int from_device, std::size_t bytes,
                          cudaStream_t stream) {
  require(!overlap(to, bytes, from, bytes), "the two sides of a copy overlap");
  submit(stream, [=] {
    require_memory(to, bytes, to_device);
    require_memory(from, bytes, from_device);
    std::memcpy(to, from, bytes);
  });
}

}  // namespace

OnDevice::OnDevice() {
  if (visitors++ == 0 && arena_open < arena_used) {
    arena_open = arena_used;
    mprotect(arena(), arena_open, PROT_READ | PROT_WRITE);
  }
}

// Changing the protection would be most of a long test's time, so a launch that goes on is only sampled.
OnDevice::~OnDevice() {
  if (--visitors > 0) return;
  ++visits;
  if (visits <= 16 || visits % 256 == 0) mprotect(arena(), std::exchange(arena_open, 0), PROT_NONE);
}

std::size_t reserved_bytes(int gpu) {
  const Entry entry(__func__);
  return reserved[gpu];
}

void require_memory(const void* data, std::size_t bytes, int device) {
  const auto* first = static_cast<const std::byte*>(data);
  require(is_on_device(data), "the device is given host memory");
  auto found = blocks.upper_bound(first);
  require(found != blocks.begin(), "an access outside any allocation");
  --found;
  require(first + bytes <= found->first + found->second.bytes, "an access outside any allocation");
  require(found->second.is_usable, "memory is used before its allocation, in stream order");
  require(found->second.device == device, "an access to another GPU's memory");
}

}  // namespace doubles

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  const Entry entry(__func__);
  require(
      properties->allocType == cudaMemAllocationTypePinned && properties->location.type == cudaMemLocationTypeDevice,
      "a pool's type or location is not set");
  visits = 0;
  mprotect(arena(), std::exchange(arena_open, 0), PROT_NONE);
  *pool = create(CUmemPoolHandle_st{properties->location.id});
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  *can_access = can_reach(device, peer) ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* list, std::size_t count) {
  const Entry entry(__func__);
  require_live(pool);
  for (std::size_t i = 0; i < count; ++i) {
    require(list[i].location.type == cudaMemLocationTypeDevice && can_reach(list[i].location.id, pool->device),
            "a pool is opened to a GPU that cannot reach it");
  }
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t bytes_to_keep) {
  const Entry entry(__func__);
  require_live(pool);
  reserve(*pool, std::min(pool->reserved, std::max(bytes_to_keep, pool->in_use + pool->being_freed)));
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  const Entry entry(__func__);
  release(pool);
  reserve(*pool, pool->in_use);
  pool->keeps = false;
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  const Entry entry(__func__);
  require_live(pool);
  require_peers_have_launched(__func__);
  return allocate(data, bytes, pool, stream);
}

cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t stream) {
  const Entry entry(__func__);
  // A default pool keeps nothing, as if it were always trimmed.
  static std::map<int, CUmemPoolHandle_st> defaults;
  const int device = stream_of(stream).device;
  return allocate(data, bytes, &defaults.try_emplace(device, CUmemPoolHandle_st{device, 0, 0, 0, false}).first->second,
                  stream);
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const Entry entry(__func__);
  require(!stream_of(stream).capture, "a capture frees memory that is not the graph's");
  release(data);
  auto* start = static_cast<std::byte*>(data);
  const Block block = blocks.at(start);
  block.pool->in_use -= block.bytes;
  block.pool->being_freed += block.bytes;
  if (!block.pool->keeps) reserve(*block.pool, block.pool->in_use);
  submit(stream, [start, bytes = block.bytes, pool = block.pool] {
    pool->being_freed -= bytes;
    require(blocks.at(start).is_usable, "memory is freed before its allocation, in stream order");
    require(std::all_of(start + bytes, start + room_for(bytes), [](std::byte value) { return value == fence; }),
            "something wrote past the end of an allocation");
    std::memset(start, poison, std::min(bytes, poisoned_bytes));
    if (bytes > poisoned_bytes) drop_pages(start, bytes);
    blocks.erase(start);
    vacant.emplace(room_for(bytes), start);
  });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  const Entry entry(__func__);
  require_peers_have_launched(__func__);
  *data = std::malloc(bytes);
  std::memset(*data, poison, std::min(bytes, alignment));
  pinned[static_cast<std::byte*>(*data)] = bytes;
  admit(*data);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  const Entry entry(__func__);
  require_no_capture(__func__);
  require_peers_have_launched(__func__);
  release(data);
  pinned.erase(static_cast<std::byte*>(data));
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  const Entry entry(__func__);
  submit(stream, [=, device = stream_of(stream).device] {
    require_memory(data, bytes, device);
    std::memset(data, value, bytes);
  });
  return cudaSuccess;
}

// With pinned memory the copy is put off like any other work; with pageable memory, the call waits for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  Entry entry(__func__);
  const int device = stream_of(stream).device;
  require(
      is_on_device(to) == (kind != cudaMemcpyDeviceToHost) && is_on_device(from) == (kind != cudaMemcpyHostToDevice),
      "a copy's direction does not match its pointers");
  if (kind == cudaMemcpyDeviceToDevice) {
    copy_between_devices(to, device, from, device, bytes, stream);
    return cudaSuccess;
  }
  const void* host = kind == cudaMemcpyHostToDevice ? from : to;
  const bool was_pinned = is_pinned(host, bytes);
  submit(stream, [=] {
    require_memory(kind == cudaMemcpyHostToDevice ? to : from, bytes, device);
    require(!was_pinned || is_pinned(host, bytes), "pinned memory was freed before a copy that uses it");
    std::memcpy(to, from, bytes);
  });
  if (was_pinned) return cudaSuccess;
  count_call("a pageable copy");
  entry.block_until([&] { return drain(stream_of(stream)); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, std::size_t bytes,
                                cudaStream_t stream) {
  const Entry entry(__func__);
  copy_between_devices(to, to_device, from, from_device, bytes, stream);
  return cudaSuccess;
}

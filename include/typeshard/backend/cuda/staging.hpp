// Copies from the host through pinned memory, since a copy from pageable memory may wait for the stream.
#pragma once

#include <cstddef>
#include <cstring>
#include <deque>
#include <utility>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail::gpu {

class Staging {
 public:
  // `await(query)` waits until `query()` returns cudaSuccess.
  template <class Await>
  void upload(const Copy& copy, Index size, const std::byte* host, std::byte* to, cudaStream_t stream, Await await) {
    if (size > chunk_bytes) {
      return for_each_run(copy, 0, copy.size(), [&](Index source, Index target, Index count) {
        upload(dense_copy(count * size), 1, host + source * size, to + target * size, stream, await);
      });
    }
    for (Index begin = 0, total = copy.size(); begin < total;) {
      const Index end = min(total, begin + chunk_bytes / size);
      const Index bytes = (end - begin) * size;
      std::byte* staged = stage(bytes, await);
      for_each_run(copy, begin, end, [=](Index source, Index target, Index count) {
        std::memcpy(staged + (target - begin) * size, host + source * size, to_size(count * size));
      });
      check(cudaMemcpyAsync(to + begin * size, staged, to_size(bytes), cudaMemcpyHostToDevice, stream),
            "copying to the device");
      record(chunks_.back().sent.get(), stream);
      begin = end;
    }
  }

  void clear() { chunks_.clear(); }

 private:
  static constexpr Index chunk_bytes = Index{4} << 20;
  static constexpr std::size_t max_chunks = 16;

  struct Chunk {
    Pinned memory;
    OwnedEvent sent;
    Index used = 0;
  };

  // Reserves `bytes` in the last chunk. The host waits only if every chunk is in flight.
  template <class Await>
  std::byte* stage(Index bytes, Await await) {
    if (chunks_.empty() || chunks_.back().used + bytes > chunk_bytes) {
      const auto oldest = [this] { return cudaEventQuery(chunks_.front().sent.get()); };
      if (chunks_.empty() || (chunks_.size() < max_chunks && !is_done(oldest()))) {
        chunks_.push_back({pin(chunk_bytes), make_event()});
      } else {
        await(oldest);
        chunks_.push_back({std::move(chunks_.front().memory), std::move(chunks_.front().sent)});
        chunks_.pop_front();
      }
    }
    Chunk& chunk = chunks_.back();
    return static_cast<std::byte*>(chunk.memory.get()) + std::exchange(chunk.used, chunk.used + bytes);
  }

  std::deque<Chunk> chunks_;
};

}  // namespace typeshard::detail::gpu

// Tracks a dry run's memory: hands out addresses with no memory behind them, and records what was live at the peak.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "typeshard/backend/dry/report.hpp"
#include "typeshard/core/device.hpp"

namespace typeshard::detail::dry {

// A block may be labelled long after the peak, so it is added to the peak's categories only when it is freed.
class MemoryTracker {
 public:
  // Null if the addresses have run out.
  void* allocate(Index bytes) {
    const Index address = blocks_.empty() ? first_address : blocks_.rbegin()->second.end;
    if (bytes > last_address - address) return nullptr;
    blocks_.emplace_hint(blocks_.end(), address, Block{bytes, address + ceil_div(bytes, 64) * 64, ++allocations_});
    in_use_ += bytes;
    activations_ += bytes;
    use_workspace(0);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  void deallocate(const void* data) noexcept {
    const auto block = blocks_.find(address_of(data));
    in_use_ -= block->second.bytes;
    if (block->second.kind == Holding::activations) activations_ -= block->second.bytes;
    count(block->second, freed_);
    blocks_.erase(block);
  }

  void label(const void* data, Holding kind) {
    const auto after = blocks_.upper_bound(address_of(data));
    if (after == blocks_.begin()) return;
    Block& block = std::prev(after)->second;
    if (address_of(data) >= block.end || block.kind != Holding::activations) return;
    block.kind = kind;
    activations_ -= block.bytes;
  }

  // Accounts for a workspace that is allocated and freed at once.
  void use_workspace(Index bytes) {
    recent_ = max(recent_, in_use_ + bytes);
    if (in_use_ + bytes <= peak_bytes_) return;
    restart();
    peak_bytes_ += bytes;
    freed_.workspace = bytes;
  }

  // Resets the peak to the current usage.
  void restart() {
    peak_bytes_ = in_use_;
    allocations_at_peak_ = allocations_;
    freed_ = {};
  }

  Index in_use() const { return in_use_; }
  Index activations() const { return activations_; }
  // The peak since the last call.
  Index take_recent_peak() { return std::exchange(recent_, in_use_); }

  PeakMemory peak() const {
    PeakMemory peak = freed_;
    for (const auto& entry : blocks_) count(entry.second, peak);
    return peak;
  }

 private:
  // No processor maps these, so a stray read stops the program instead of giving a wrong answer.
  static constexpr Index first_address = Index{3} << 60U;
  static constexpr Index last_address = Index{7} << 60U;

  struct Block {
    Index bytes;
    Index end;
    Index number;
    Holding kind = Holding::activations;
  };

  static Index address_of(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

  void count(const Block& block, PeakMemory& peak) const {
    Index* const kinds[] = {&peak.activations, &peak.parameters,      &peak.gathered_parameters,
                            &peak.gradients,   &peak.optimizer_state, &peak.workspace};
    if (block.number <= allocations_at_peak_) *kinds[static_cast<int>(block.kind)] += block.bytes;
  }

  std::map<Index, Block> blocks_;
  Index allocations_ = 0;
  Index in_use_ = 0;
  Index activations_ = 0;
  Index peak_bytes_ = 0;
  Index recent_ = 0;
  Index allocations_at_peak_ = 0;
  PeakMemory freed_;
};

}  // namespace typeshard::detail::dry

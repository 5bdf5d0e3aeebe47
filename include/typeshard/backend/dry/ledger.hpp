// Hands out addresses with no memory behind them, and remembers what was in use at the peak.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "typeshard/backend/dry/report.hpp"
#include "typeshard/core/device.hpp"

namespace typeshard::detail::dry {

// A block may get its label long after the peak, so it is added to the peak's kinds only when it goes.
class Ledger {
 public:
  // Null if the addresses have run out.
  void* open(Index bytes) {
    const Index address = blocks_.empty() ? first_address : blocks_.rbegin()->second.end;
    if (bytes > last_address - address) return nullptr;
    blocks_.emplace_hint(blocks_.end(), address, Block{bytes, address + ceil_div(bytes, 64) * 64, ++opened_});
    in_use_ += bytes;
    activations_ += bytes;
    visit(0);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  void close(const void* data) noexcept {
    const auto block = blocks_.find(address_of(data));
    in_use_ -= block->second.bytes;
    if (block->second.kind == Holding::activations) activations_ -= block->second.bytes;
    count(block->second, gone_);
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

  // Workspace that comes and goes before anything else does.
  void visit(Index bytes) {
    recent_ = max(recent_, in_use_ + bytes);
    if (in_use_ + bytes <= most_) return;
    restart();
    most_ += bytes;
    gone_.workspace = bytes;
  }

  // Makes this moment the peak.
  void restart() {
    most_ = in_use_;
    opened_at_peak_ = opened_;
    gone_ = {};
  }

  Index in_use() const { return in_use_; }
  Index activations() const { return activations_; }
  // The most in use since the last call.
  Index take_recent_peak() { return std::exchange(recent_, in_use_); }

  PeakMemory peak() const {
    PeakMemory peak = gone_;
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
    if (block.number <= opened_at_peak_) *kinds[static_cast<int>(block.kind)] += block.bytes;
  }

  std::map<Index, Block> blocks_;
  Index opened_ = 0;
  Index in_use_ = 0;
  Index activations_ = 0;
  Index most_ = 0;
  Index recent_ = 0;
  Index opened_at_peak_ = 0;
  PeakMemory gone_;
};

}  // namespace typeshard::detail::dry

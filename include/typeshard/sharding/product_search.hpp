// Finds the strategy of a sharded product whose busiest rank receives the fewest bytes, by trying them all.
#pragma once

#include "typeshard/sharding/product_strategy.hpp"

namespace typeshard::detail {

// It can be paused, since compilers limit the work of one constant expression. Among strategies of equal bytes it takes
// the one of least arithmetic on the busiest rank, and then of least memory.
class ProductSearch {
 public:
  constexpr explicit ProductSearch(const ShardedProduct& product) : product_(product) {
    for (int l = 0; l < ProductLabels::most; ++l) {
      if (has(product.labels.all(), l)) labels_[label_count_++] = l;
    }
    for (int a = 0, earlier = 0; a < grid().axes; ++a) {
      if (grid().size[a] > 1) candidates_ *= choices(earlier++);
    }
  }

  constexpr bool is_done() const { return candidate_ == candidates_; }
  // False only if nothing fits the budget.
  constexpr bool has_result() const { return best_cost_.bytes >= 0; }
  constexpr const ProductStrategy& result() const { return best_; }
  // Of the result's busiest rank.
  constexpr Index bytes() const { return best_cost_.bytes; }

  // A unit of `work` is one rank's bytes under one strategy.
  TYPESHARD_COLD constexpr ProductSearch& advance(Index work = max_elements) {
    const Index ranks = product(grid().size, 0, grid().axes);
    for (; work > 0 && !is_done(); --work) {
      if (checked_ == 0) {
        work -= product_.budget == no_budget ? 4 : 100;
        if (!begin_candidate()) {
          ++candidate_;
          continue;
        }
      }
      // Most strategies lose on the rank on which the one before them lost.
      const Index rank = (first_rank_ + checked_++) % ranks;
      cost_.bytes = max(cost_.bytes, trial_.bytes_received(coordinate_of(grid().size, grid().axes, rank)));
      const bool has_lost = has_result() && !(cost_ < best_cost_);
      if (!has_lost && checked_ < ranks) continue;
      if (has_lost) {
        first_rank_ = rank;
      } else {
        best_ = trial_;
        best_cost_ = cost_;
      }
      checked_ = 0;
      ++candidate_;
    }
    return *this;
  }

 private:
  struct Cost {
    Index bytes = -1;
    double flops = 0;
    Index panels = 0, buffers = 0;

    constexpr bool operator<(const Cost& other) const {
      if (bytes != other.bytes) return bytes < other.bytes;
      if (flops != other.flops) return flops < other.flops;
      return panels != other.panels ? panels < other.panels : buffers < other.buffers;
    }
  };

  constexpr const Layout& grid() const { return product_.tensor[0]; }

  // An axis splits a label inside all the earlier axes that split it, or just outside one of them; or it splits none.
  constexpr Index choices(int earlier_axes) const { return label_count_ + earlier_axes + 1; }

  constexpr bool begin_candidate() {
    Placement split[max_axes];
    int earlier[max_axes] = {};
    Index digits = candidate_;
    for (int a = 0, count = 0; a < grid().axes; ++a) {
      if (grid().size[a] == 1) continue;
      const Index choice = digits % choices(count);
      digits /= choices(count);
      if (choice < label_count_) {
        split[a] = shard(labels_[choice]);
        for (int b = 0; b < a; ++b) split[a].order += split[b].is_shard() && split[b].dim == split[a].dim ? 1 : 0;
      } else if (choice < label_count_ + count) {
        split[a] = split[earlier[choice - label_count_]];
        if (!split[a].is_shard()) return false;
        for (int b = 0; b < a; ++b) {
          if (split[b].is_shard() && split[b].dim == split[a].dim && split[b].order >= split[a].order) ++split[b].order;
        }
      } else {
        for (const Layout& tensor : product_.tensor) {
          if (!tensor.placement[a].is_replicate()) return false;
        }
      }
      earlier[count++] = a;
    }
    trial_ = ProductStrategy(product_, split);
    if (!trial_.fit_budget()) return false;
    cost_ = {0, trial_.flops(nullptr), trial_.panels(), trial_.buffer_bytes(nullptr)};
    return true;
  }

  ShardedProduct product_;
  int labels_[ProductLabels::most] = {};
  int label_count_ = 0;
  Index candidates_ = 1;

  Index candidate_ = 0;
  ProductStrategy trial_;
  // With the bytes of the busiest of the `checked_` ranks so far.
  Cost cost_;
  Index checked_ = 0;
  Index first_rank_ = 0;

  ProductStrategy best_;
  Cost best_cost_;
};

}  // namespace typeshard::detail

// Runs a product of tensors in any placements by its strategy: moves the operands, multiplies, and moves the output.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/runtime/chunked_product.hpp"
#include "typeshard/sharding/product_search.hpp"

namespace typeshard::detail {

struct ChosenStrategy : Counted {
  ProductStrategy strategy;
  // What the busiest rank receives.
  Index bytes = 0;
};

[[noreturn]] TYPESHARD_COLD inline void refuse_budget(const ShardedProduct& product, const DeviceMesh& mesh,
                                                      const CallSite& site) {
  constexpr const char* outputs[] = {", for the left operand's gradient", ", for the right operand's gradient", ""};
  ShardedProduct enough = product;
  for (enough.budget = 1; !ProductSearch(enough).advance().has_result();) enough.budget *= 2;
  fail_on(mesh.rank().index(), site, rule::memory_budget.text,
          join({"given ", product.budget, outputs[product.output], "; ", enough.budget, " is enough"}));
}

// The latest strategies, so that run-time sizes cannot make it grow without bound.
class StrategyCache : public Erased {
 public:
  static Ref<ChosenStrategy> find(const DeviceMesh& mesh, const ShardedProduct& product, const CallSite& site) {
    Ref<Erased>& kept = mesh.rank().strategy_cache();
    if (!kept) kept = Ref<Erased>(new StrategyCache);
    Digest key = mix_index(0, product.output);
    for (const Layout& tensor : product.tensor) key = mix_layout(key, tensor);
    Ref<ChosenStrategy>* ways = static_cast<StrategyCache&>(*kept).entries_ + key % sets * ways_per_set;
    std::size_t found = 0;
    while (found < ways_per_set && !(ways[found] && ways[found]->strategy.product() == product)) ++found;
    if (found == ways_per_set) ways[--found] = search(mesh, product, site);
    for (; found > 0; --found) ways[found].swap(ways[found - 1]);
    return ways[0];
  }

 private:
  TYPESHARD_COLD static Ref<ChosenStrategy> search(const DeviceMesh& mesh, const ShardedProduct& product,
                                                   const CallSite& site) {
    ProductSearch search(product);
    if (!search.advance().has_result()) refuse_budget(product, mesh, site);
    return Ref<ChosenStrategy>(new ChosenStrategy{{}, search.result(), search.bytes()});
  }

  static constexpr std::size_t sets = 32;
  static constexpr std::size_t ways_per_set = 4;
  Ref<ChosenStrategy> entries_[sets * ways_per_set];
};

class PlannedProduct {
 public:
  // `product` has the operands and the bias in their given placements, and no output. `combine` reduces each of its
  // tensors.
  PlannedProduct(const DeviceMesh& mesh, const ProductStrategy& strategy, LocalProduct product,
                 const Combine (&combine)[4])
      : mesh_(mesh), strategy_(strategy), product_(std::move(product)), combine_(combine) {}

  // With `keeps_terms`, a sum that needs only an all-reduce is left Partial.
  [[gnu::noinline]] Array run(bool keeps_terms = false) {
    if (Array& bias = product_.piece[3]) bias = moved(bias, strategy_.local_layout_of(3, bias->layout), 3);
    if (strategy_.panels() > 1) return run_in_panels();
    const Layout& terms = strategy_.local(out_);
    const Layout& wanted = strategy_.product().tensor[out_];
    const bool moves_output =
        !keeps_terms || without_trivial_axes(replicated_on(terms, partial_axes(terms))) != without_trivial_axes(wanted);
    // The largest move that can be divided overlaps the arithmetic.
    int chunked = -1;
    Chunks chunks;
    for (int t = 0; t < 3; ++t) {
      const Chunks found = t != out_ || moves_output ? chunks_for(t) : Chunks();
      if (!found || (chunked >= 0 && volume(t) <= volume(chunked))) continue;
      chunked = t;
      chunks = found;
    }
    for (int t = 0; t < 3; ++t) {
      if (t != out_ && t != chunked) product_.piece[t] = moved(product_.piece[t], strategy_.local(t), t);
    }
    product_.piece[out_] = allocate(mesh_, terms, site());
    if (chunked == out_) return ChunkedReduction(product_, labels(), request(wanted, out_), chunks).result();
    if (chunked >= 0) {
      ChunkedGather gather(product_.piece[chunked], strategy_.local(chunked), chunks, 0, site());
      product_.piece[chunked] = gather.result();
      gather.multiply(product_, labels(), chunked);
    } else {
      product_.run();
    }
    const Array output = std::move(product_.piece[out_]);
    return moves_output && terms != wanted ? move_to(*output, request(wanted, out_), site()) : output;
  }

  // After `run`, in the placements in which it was multiplied, unless that was in panels.
  const Array& operand(int t) const { return product_.piece[t]; }

 private:
  const ProductLabels& labels() const { return strategy_.labels(); }
  const CallSite& site() const { return product_.site; }
  Request request(const Layout& to, int t) const { return {mesh_, to, combine_[t]}; }
  Index volume(int t) const { return largest_box(strategy_.local(t)).count * size_of(strategy_.local(t).dtype); }

  Array moved(const Array& x, const Layout& to, int t) const {
    if (x->layout == to) return x;
    const bool is_slice = (partial_axes(x->layout) | partial_axes(to)) == 0 && move_step(x->layout, to).axes == 0;
    return is_slice ? fit(x, to, site()) : move_to(*x, request(to, t), site());
  }

  Chunks chunks_for(int t) const {
    const Route& route = strategy_.route(t);
    const Step& step = route.step[0];
    if (route.count != 1 || (t == out_ ? !reduces(step.kind) : step.kind != Collective::all_gather)) return {};
    if (mesh_.rank().chunk_size(mesh_, step.axes).rows == 0) return {};
    const Chunks chunks = chunks_of(mesh_, step.from, step.to, labels(), t);
    const bool is_summed = chunks && t != out_ && strategy_.is_contracted(labels().of[t][chunks.dim]);
    return is_summed && !strategy_.product().can_accumulate() ? Chunks() : chunks;
  }

  // Starts moving the part of x that lies in `window`.
  AsyncWork start_panel(const TensorImpl& x, int t, const Box& window, const Layout& to) const {
    const Chunk chunk{.window = window};
    const Route& route = strategy_.route(t);
    const bool overlaps = route.count > 0 && mesh_.rank().chunk_size(mesh_, route.step[0].axes).rows > 0;
    return {*block_of(x, chunk.of(x.box), site()),
            {mesh_, to, combine_[t], 0, false, &chunk, overlaps},
            nullptr,
            overlaps ? Overlap::with_compute : Overlap::none,
            site()};
  }

  // As SUMMA does. The operands' next panels, and the output's previous one, travel while a panel is multiplied.
  TYPESHARD_COLD Array run_in_panels() {
    const Layout& wanted = strategy_.product().tensor[out_];
    const bool is_in_place = strategy_.route(out_).count == 0;
    const Box own = own_box(mesh_, strategy_.local(out_));
    const Index sum_length = strategy_.reuse(out_);
    Array result = is_in_place || sum_length < strategy_.panels() ? allocate(mesh_, wanted, site()) : Array();
    LocalProduct panel = product_;
    AsyncWork moving[3];
    const auto start_operands = [&](Index index) {
      for (int t = 0; t < 3 && index < strategy_.panels(); ++t) {
        if (t == out_ || index % strategy_.reuse(t) != 0) continue;
        moving[t] = start_panel(*product_.piece[t], t, strategy_.window(t, index), strategy_.local(t));
      }
    };
    const auto finish_output = [&] {
      if (moving[out_].result()) store_block(*moving[out_].wait(site()), *result);
    };
    start_operands(0);
    for (Index index = 0; index < strategy_.panels(); ++index) {
      for (int t = 0; t < 3; ++t) {
        if (t != out_ && moving[t].result()) panel.piece[t] = moving[t].wait(site());
      }
      start_operands(index + 1);
      const Box window = strategy_.window(out_, index);
      Array& output = panel.piece[out_];
      panel.adds = index % sum_length != 0;
      if (!panel.adds) {
        const Box box = intersect(own, window);
        output =
            is_in_place ? room_for_block(*result, box, site()) : allocate(mesh_, strategy_.local(out_), box, site());
        if (const Array& bias = product_.piece[3]) {
          panel.piece[3] = block_of(*bias, labels().matching(3, bias->box, out_, box), site());
        }
      }
      panel.run();
      if ((index + 1) % sum_length != 0) continue;
      const Array done = std::move(output);
      if (!result) return move_to(*done, request(wanted, out_), site());
      if (is_in_place) store_block(*done, *result);
      finish_output();
      if (!is_in_place) moving[out_] = start_panel(*done, out_, window, wanted);
    }
    finish_output();
    return result;
  }

  const DeviceMesh& mesh_;
  const ProductStrategy& strategy_;
  LocalProduct product_;
  int out_ = product_.output;
  const Combine (&combine_)[4];
};

}  // namespace typeshard::detail

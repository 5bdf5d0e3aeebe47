// Sorts a rank's tokens by where they go, and permutes and unpermutes their rows. The CPU's kernels
// are here; cuda.cuh and dry.hpp have the others.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/moe/arguments.hpp"
#include "typeshard/moe/fused_mlp.hpp"

namespace typeshard::detail {
namespace cpu {

struct SumRows {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const RowSum<T>* arguments, Index begin, Index end) {
    constexpr int w = width<Bytes, T>;
    const RowSum<T> p = *arguments;
    for (Index row = begin; row < end; ++row) {
      const Slot* indices = p.indices + row * p.width;
      T* out = p.out + row * p.length;
      if (p.width == 1 && indices[0] != no_slot) {
        __builtin_memcpy(out, p.source + indices[0] * p.length, to_size(p.length) * sizeof(T));
        continue;
      }
      for (Index i = 0, left = p.length; left > 0; i += w, left -= w) {
        Vec<Wide<T>, w> sum{};
        for (Index j = 0; j < p.width; ++j) {
          if (indices[j] != no_slot) sum += load_next<w>(p.source + indices[j] * p.length + i, left);
        }
        store_next<w>(out + i, left, sum);
      }
    }
  }
};

}  // namespace cpu

template <Floating T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const RowSum<T>& p) {
  cpu::in_parallel(p.rows, ceil_div(cpu::least_share, max(p.length, 1)), [&](Index begin, Index end) {
    if (p.length > 0) cpu::dispatch<cpu::SumRows>(&p, begin, end);
  });
}

// A counting sort.
inline void stable_sort(Cpu /*device*/, Rank& rank, const SlotSort& p, const CallSite& site) {
  const Workspace workspace(rank, p.bins * Index{sizeof(Slot)}, site);
  auto* next = reinterpret_cast<Slot*>(workspace.data());
  for (Index bin = 0; bin < p.bins; ++bin) p.counts[bin] = 0;
  for (Index i = 0; i < p.count; ++i) {
    if (p.keys[i] < p.bins) ++p.counts[p.keys[i]];
  }
  for (Slot bin = 0, start = 0; bin < p.bins; start += p.counts[bin++]) next[bin] = start;
  for (Slot row = 0, slot = 0; slot < p.count; ++row) {
    for (Index j = 0; j < p.width; ++j, ++slot) {
      const Slot to = p.destinations[slot] = p.keys[slot] < p.bins ? next[p.keys[slot]]++ : no_slot;
      if (to == no_slot) continue;
      p.slots[to] = slot;
      p.rows[to] = row;
    }
  }
}

inline Array slot_list(Rank& rank, Index count, const CallSite& site) {
  return local_matrix(rank, DType::i32, 1, count, site);
}

// The result of a SlotSort, as one array [3, rows, width] so that the tape can keep it.
struct Permutation {
  Array array;

  Index source_rows() const { return array->box.extent[1]; }
  Index width() const { return array->box.extent[2]; }
  Slot* destinations() const { return array->as<Slot>(); }
  Slot* slots() const { return destinations() + source_rows() * width(); }
  Slot* rows() const { return slots() + source_rows() * width(); }
};

// Sorts `rows` * `width` slots by the keys that `write_key(slot, keys)` gives them, and writes `bins` counts.
template <Device D, class WriteKey>
Permutation sort_slots(Rank& rank, Index rows, Index width, const WriteKey& write_key, Index bins, Slot* counts,
                       const CallSite& site) {
  if (width > max_slots / max(rows, 1)) {
    fail_on(rank.index(), site, "typeshard: a rank routes fewer than 2^31 choices at once; pass fewer tokens",
            join({rows, " tokens of ", width, " choices"}));
  }
  const Array keys = slot_list(rank, rows * width, site);
  Kernels<D>::for_each(rank.queue(), write_key, rows * width, keys->as<Slot>());
  Permutation order{allocate(rank.alone(), Layout{DType::i32, 3, 0, {3, rows, width}}, site)};
  stable_sort(
      D{}, rank,
      SlotSort{rows * width, width, bins, keys->as<Slot>(), counts, order.destinations(), order.slots(), order.rows()},
      site);
  return order;
}

// `source` is read as rows of `length`.
template <Device D, Floating T>
Array sum_rows(const TensorImpl& source, Index length, const Slot* indices, Index rows, Index width,
               const CallSite& site) {
  Array out = local_matrix(source.rank(), dtype_of<T>, rows, length, site);
  run_kernel<D>(source.rank().queue(), RowSum<T>{rows, length, width, indices, source.as<const T>(), out->as<T>()});
  return out;
}

// Gathers a row for each of the first `count` destinations.
template <Device D, Floating T>
Array permute(const Permutation& order, Index count, const TensorImpl& rows, const CallSite& site) {
  return sum_rows<D, T>(rows, rows.box.extent[rows.box.dims - 1], order.rows(), count, 1, site);
}

// The other way: for each row, the sum of the rows at its destinations.
template <Device D, Floating T>
Array unpermute(const Permutation& order, const TensorImpl& permuted, const CallSite& site) {
  return sum_rows<D, T>(permuted, permuted.box.extent[1], order.destinations(), order.source_rows(), order.width(),
                        site);
}

// One (token, expert) assignment, which travels beside its token. It has the size of two weights.
template <std::floating_point T>
struct Assignment {
  using Id = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;

  T weight;
  // -1 if there is no such expert.
  Id expert;
};

struct PackAssignment {
  Index experts;

  template <std::floating_point T>
  TYPESHARD_HOST_DEVICE void operator()(Index i, Assignment<T>* out, const Index* ids, const T* weights) const {
    const Index id = ids[i] >= 0 && ids[i] < experts ? ids[i] : -1;
    out[i] = Assignment<T>{weights != nullptr ? weights[i] : 0, static_cast<typename Assignment<T>::Id>(id)};
  }
};

// A matrix of Assignment<G>, with a row for each token. `weights` may be null.
template <Device D, std::floating_point G>
Array pack_assignments(const TensorImpl& ids, const G* weights, Index experts, const CallSite& site) {
  Array pairs = local_matrix(ids.rank(), dtype_of<G>, token_count(ids), 2 * ids.box.extent[ids.box.dims - 1], site);
  Kernels<D>::for_each(ids.rank().queue(), PackAssignment{experts}, ids.box.count, pairs->as<Assignment<G>>(),
                       ids.as<const Index>(), weights);
  return pairs;
}

// A bin for each of experts [first, first + listed), then one for the experts that do not exist.
template <std::floating_point T>
struct ExpertKey {
  const Assignment<T>* assignments;
  Index first, listed;

  TYPESHARD_HOST_DEVICE void operator()(Index i, Slot* keys) const {
    const Index expert = assignments[i].expert;
    const Index bin = expert >= first && expert < first + listed ? expert - first : listed + 1;
    keys[i] = static_cast<Slot>(expert < 0 ? listed : bin);
  }
};

// By expert, of those `listed`. Writes a count for each, and one of the assignments to experts that do not exist.
template <Device D, std::floating_point G>
Permutation sort_by_expert(const TensorImpl& assignments, Range listed, Slot* counts, const CallSite& site) {
  const ExpertKey<G> key{assignments.as<const Assignment<G>>(), listed.offset, listed.extent};
  return sort_slots<D>(assignments.rank(), assignments.box.extent[0], assignments.box.extent[1] / 2, key,
                       listed.extent + 1, counts, site);
}

// For each assignment and shard of its expert: the rank that holds that, unless the token goes there already.
template <std::floating_point T>
struct RankKey {
  const Assignment<T>* assignments;
  // [experts, shards]; `members` where none does.
  const Slot* owners;
  Index width, shards, members;

  TYPESHARD_HOST_DEVICE Index owner(Index assignment, Index shard) const {
    const Index expert = assignments[assignment].expert;
    return expert < 0 ? members : owners[expert * shards + shard];
  }

  TYPESHARD_HOST_DEVICE void operator()(Index i, Slot* keys) const {
    const Index assignment = i / shards;
    const Index shard = i % shards;
    const Index member = owner(assignment, shard);
    bool is_first = true;
    for (Index earlier = assignment - assignment % width; earlier < assignment; ++earlier) {
      is_first = is_first && owner(earlier, shard) != member;
    }
    keys[i] = static_cast<Slot>(is_first ? member : members);
  }
};

// For each assignment of the rows that are sent.
struct GatherAssignments {
  Index top_k;

  template <std::floating_point T>
  TYPESHARD_HOST_DEVICE void operator()(Index i, Assignment<T>* out, const Assignment<T>* all, const Slot* rows) const {
    out[i] = all[rows[i / top_k] * top_k + i % top_k];
  }
};

// For each of the experts' rows.
struct GatherWeights {
  template <std::floating_point T>
  TYPESHARD_HOST_DEVICE void operator()(Index i, T* weights, const Assignment<T>* all, const Slot* slots) const {
    weights[i] = all[slots[i]].weight;
  }
};

}  // namespace typeshard::detail

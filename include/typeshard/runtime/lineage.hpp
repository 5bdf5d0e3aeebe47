// How a tensor was made, as digests that collectives compare, and a log that traces a difference back to its line.
#pragma once

#include <cstddef>
#include <string>

#include "typeshard/comm/transport.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/runtime/device_mesh.hpp"

namespace typeshard::detail {

// A tensor that is made from each rank's own piece has no data to compare, so it is known by its source line, and by
// how many such tensors came before it. Ranks agree if either is equal: they may make their pieces in different
// branches, and one may make a tensor on the side. Zeros mean that nothing is known.
struct Digests {
  Digest by_line = 0;
  Digest by_order = 0;

  bool operator==(const Digests&) const = default;
};

// `any` is for lists that ranks may have in different orders.
enum class MergeOrder : bool { fixed, any };

constexpr Digests merged(const Digests& a, const Digests& b, MergeOrder order = MergeOrder::fixed) {
  if (order == MergeOrder::any || a == Digests{} || b == Digests{})
    return {a.by_line + b.by_line, a.by_order + b.by_order};
  return {mix(mix(0, a.by_line), b.by_line), mix(mix(0, a.by_order), b.by_order)};
}

// The ranks that differ from this one only along `axes` of `mesh`.
struct ReplicaGroup {
  const DeviceMesh* mesh = nullptr;
  Mask axes = 0;

  // Equal on the group's ranks, and on no others.
  [[gnu::noinline]] Digest id_of(int rank) const {
    const Index place = index_in_group(mesh->grid().layout, ~axes, mesh->coordinate_of_rank(rank));
    return mix_index(mix_index(mix(mesh->digest(), axes), mesh->copy_of_rank(rank)), place);
  }

  // Our place in the group, and its size.
  Range whole() const {
    return {index_in_group(mesh->grid().layout, axes, mesh->coordinate()), group_size(mesh->grid().layout, axes)};
  }

  // Our place among the members of a transfer that are in the group, and their number.
  [[gnu::noinline]] Range within(const Transfer& transfer) const {
    const int self = transfer.own().rank;
    const Digest own = id_of(self);
    Range found;
    for (std::size_t i = 0; i < transfer.members.size(); ++i) {
      const int rank = transfer.members.rank(i);
      if (rank == self) found.offset = found.extent;
      found.extent += id_of(rank) == own ? 1 : 0;
    }
    return found;
  }
};

// Digests of data that only some of a mesh's ranks must share, as a batch is along tp and not along dp. Never changed.
struct ReplicaDigests : Counted {
  struct Entry {
    ReplicaGroup group;
    Digests digests;
  };

  explicit ReplicaDigests(std::size_t room) : entries(room) {}

  Entry* begin() const { return entries.begin(); }
  Entry* end() const { return entries.begin() + count; }

  void add(const Entry& added, MergeOrder order) {
    for (Entry& entry : *this) {
      if (entry.group.axes != added.group.axes || entry.group.mesh->digest() != added.group.mesh->digest()) continue;
      // Adding what is there changes nothing, so that it is all the same whether two tensors share this object.
      if (order == MergeOrder::any || entry.digests != added.digests)
        entry.digests = merged(entry.digests, added.digests, order);
      return;
    }
    entries[count++] = added;
  }

  FixedArray<Entry> entries;
  std::size_t count = 0;
};

struct Lineage {
  // Equal on all the ranks of the tensor's mesh.
  Digests digests{};
  Ref<ReplicaDigests> replicas{};
  // Of a tensor that a recomputed function made. It is compared between the two runs, and never across ranks.
  Digest local = 0;
  // The latest record of the rank's log that leads to it, or 0.
  Index record = 0;

  [[gnu::noinline]] void add_replicas(const ReplicaDigests::Entry* first, const ReplicaDigests::Entry* last,
                                      MergeOrder order) {
    const std::size_t own = replicas ? replicas->count : 0;
    Ref<ReplicaDigests> all(new ReplicaDigests(own + static_cast<std::size_t>(last - first)));
    for (std::size_t i = 0; i < own; ++i) all->entries[all->count++] = replicas->entries[i];
    for (; first != last; ++first) all->add(*first, order);
    replicas = std::move(all);
  }

  // The term of rank `self`, which has this `place` among the members. Without a transfer to list those, they include
  // all of its replicas. The first of n ranks gives 1 - n times its digest, so that equal ones cancel.
  [[gnu::noinline]] LineageSum term_among(int self, Range place, const Transfer* transfer) const {
    LineageSum sum;
    const auto add = [&sum](const Digests& of, Digest id, Range at) {
      const auto weight = static_cast<Digest>(at.offset == 0 ? 1 - at.extent : 1);
      sum += {static_cast<std::uint32_t>(weight * (mix(id, of.by_line) >> 32U)),
              static_cast<std::uint32_t>(weight * (mix(id, of.by_order) >> 32U))};
    };
    add(digests, 0, place);
    if (!replicas) return sum;
    for (const auto& [group, own] : *replicas) {
      add(own, group.id_of(self), transfer != nullptr ? group.within(*transfer) : group.whole());
    }
    return sum;
  }
};

// A ring of a rank's latest operations. The rank's thread writes it, and that of any rank that fails may read it.
class LineageLog final : public AncestorList {
 public:
  // Without a log, as for a single rank, every record is 0.
  explicit LineageLog(bool is_kept) : words_(is_kept ? new Digest[capacity * record_words] : nullptr) {}
  ~LineageLog() override { delete[] words_; }

  // Returns the new record, whose digest all of `group` should have too.
  Index add(Index parent, Digest digest, const ReplicaGroup& group, const CallSite& site) {
    return words_ == nullptr ? parent : write({digest, group, site, {parent, 0}});
  }

  [[gnu::noinline]] void merge(Lineage& into, const Lineage& other, MergeOrder order = MergeOrder::fixed) {
    into.digests = merged(into.digests, other.digests, order);
    if (!into.replicas) {
      into.replicas = other.replicas;
    } else if (other.replicas && (other.replicas.get() != into.replicas.get() || order == MergeOrder::any)) {
      into.add_replicas(other.replicas->begin(), other.replicas->end(), order);
    }
    if (other.record == 0 || other.record == into.record || words_ == nullptr) return;
    into.record = into.record == 0 ? other.record : write({0, {}, {}, {into.record, other.record}});
  }

  TYPESHARD_COLD void append_to(std::string& list, Index last, const Transfer& transfer) const override {
    if (words_ == nullptr || last == 0) return;
    const Index first = max(__atomic_load_n(&count_, __ATOMIC_ACQUIRE) - Index{capacity} + margin, 1);
    const FixedArray<bool> is_ancestor(capacity);
    is_ancestor[to_size(last) % capacity] = true;
    bool has_forgotten = last < first;
    for (Index at = last; at >= first; --at) {
      if (!is_ancestor[to_size(at) % capacity]) continue;
      for (const Index parent : read(at).parents) {
        if (parent >= first) is_ancestor[to_size(parent) % capacity] = true;
        has_forgotten = has_forgotten || (parent > 0 && parent < first);
      }
    }
    if (has_forgotten) append_ancestor(list, 0, 0, {"", {"", 0}});
    for (Index at = first; at <= last; ++at) {
      if (!is_ancestor[to_size(at) % capacity]) continue;
      const Record record = read(at);
      if (record.group.mesh == nullptr || record.site.operation == nullptr || record.site.where.file == nullptr)
        continue;
      append_ancestor(list, mix(record.group.id_of(transfer.own().rank), record.digest),
                      record.group.within(transfer).extent, record.site);
    }
  }

 private:
  // Without a mesh, it only joins two others.
  struct Record {
    Digest digest;
    ReplicaGroup group;
    CallSite site;
    Index parents[2];
  };

  // Holds a training step of a model of some 30 layers. Pages that are never written take no memory.
  static constexpr std::size_t capacity = 8192;
  // The oldest records are about to be overwritten.
  static constexpr Index margin = 256;
  static constexpr std::size_t record_words = sizeof(Record) / sizeof(Digest);

  // Word by word, so that a reader that is overtaken gets a wrong line at worst.
  [[gnu::noinline]] Index write(const Record& record) {
    Digest words[record_words];
    __builtin_memcpy(words, &record, sizeof record);
    Digest* slot = words_ + to_size(count_ + 1) % capacity * record_words;
    TYPESHARD_UNROLL
    for (const Digest word : words) __atomic_store_n(slot++, word, __ATOMIC_RELAXED);
    __atomic_store_n(&count_, count_ + 1, __ATOMIC_RELEASE);
    return count_;
  }

  Record read(Index at) const {
    Digest words[record_words];
    const Digest* slot = words_ + to_size(at) % capacity * record_words;
    for (Digest& word : words) word = __atomic_load_n(slot++, __ATOMIC_RELAXED);
    Record record{};
    __builtin_memcpy(static_cast<void*>(&record), words, sizeof record);
    return record;
  }

  Digest* words_;
  Index count_ = 0;
};

// What must be equal within each copy of `mesh`, for a collective in which copies that did different work meet.
[[gnu::noinline]] inline Lineage within_copies(const Lineage& lineage, const DeviceMesh& mesh) {
  Lineage result{.record = lineage.record};
  if (mesh.size() == 1) return result;
  result.replicas = Ref<ReplicaDigests>(new ReplicaDigests(1 + (lineage.replicas ? lineage.replicas->count : 0)));
  result.replicas->add({{&mesh, ~Mask{0}}, lineage.digests}, MergeOrder::fixed);
  if (!lineage.replicas) return result;
  for (const ReplicaDigests::Entry& entry : *lineage.replicas) {
    if (entry.group.mesh->lies_within(mesh)) result.replicas->add(entry, MergeOrder::fixed);
  }
  return result;
}

}  // namespace typeshard::detail

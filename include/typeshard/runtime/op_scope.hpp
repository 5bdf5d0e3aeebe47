// The operation that a rank is running: gathers the lineage that its collectives compare and that its result gets.
#pragma once

#include <utility>

#include "typeshard/runtime/array.hpp"

namespace typeshard::detail {

inline Mask replica_axes(const Layout& layout) { return axes_of(layout, Placement::Kind::replicate); }
inline bool has_replicas(const Layout& layout) { return group_size(layout, replica_axes(layout)) > 1; }

// Padding may hold anything, so types that have some are not compared.
inline Digest hash_elements(DType type, const void* data, Index count) {
  return hash_bytes(data, is_padded(type) ? 0 : count * size_of(type));
}

// Of this rank's piece. On a device, the host waits for it.
TYPESHARD_COLD inline Digest digest_of(const TensorImpl& x) {
  Queue& queue = x.rank().queue();
  if (x.strides != nullptr) return digest_of(*duplicate(x, x.mesh, x.layout, x.box, x.exposed_by));
  if (queue.is_host() || is_padded(x.layout.dtype)) return hash_elements(x.layout.dtype, x.data, x.box.count);
  const FixedArray<std::byte> buffer(to_size(min(x.bytes(), Index{16} << 20U)));
  Digest digest = 0;
  for (Index at = 0; at < x.bytes(); at += static_cast<Index>(buffer.size())) {
    const Index bytes = min(static_cast<Index>(buffer.size()), x.bytes() - at);
    queue.download(x.data + at, buffer.begin(), bytes);
    digest = mix(digest, hash_bytes(buffer.begin(), bytes));
  }
  return digest;
}

// Scopes nest, and an inner one starts afresh. A collective outside any compares no lineage, and a rank that keeps
// none has no scope.
class OpScope {
 public:
  // An operation that a user called.
  OpScope(Rank& rank, const CallSite& site, Digest name)
      : rank_(rank), outer_(enter(rank)), site_(&site), arguments_(name) {}

  // One that keeps the value, or makes a tensor from nothing.
  OpScope(Rank& rank, const CallSite& site) : OpScope(rank, site, 0) {}

  // The library's own work for a tensor of this lineage, to which the operations inside add nothing.
  OpScope(Rank& rank, Lineage lineage) : rank_(rank), outer_(enter(rank)), lineage_(std::move(lineage)) {}

  OpScope(const OpScope&) = delete;
  ~OpScope() { rank_.op_scope() = outer_; }

  // The innermost, if a user called it.
  static OpScope* of_user(Rank& rank) {
    OpScope* scope = rank.op_scope();
    return scope != nullptr && scope->site_ != nullptr ? scope : nullptr;
  }

  // Scalars, keys and sizes, as their bits.
  void add_argument(Digest bits) { arguments_ = mix(arguments_, bits); }

  [[gnu::noinline]] void add_operand(const TensorImpl& x) {
    add_lineage(x.lineage);
    // What a recomputed function did not make itself is known by its number.
    if (const Index first = rank_.gradients().recomputed_from; first >= 0) {
      lineage_.local = mix_index(mix_index(lineage_.local, x.serial < first ? x.serial : -1), x.version);
    }
    if (!x.is_watched() || !x.rank().queue().is_host() || !wants_data(x.layout)) return;
    const Digest change = digest_of(x) - x.digest_when_exposed;
    if (change != 0) add_data({&x.mesh, replica_axes(x.layout)}, change, x.exposed_by);
  }

  void add_lineage(const Lineage& lineage, MergeOrder order = MergeOrder::fixed) {
    rank_.log().merge(lineage_, lineage, order);
    if (is_recomputed()) lineage_.local = mix(lineage_.local, lineage.local);
  }

  // Whether anything would compare a hash of a piece that lies like this.
  bool wants_data(const Layout& layout) const {
    return (has_replicas(layout) || is_recomputed()) && rank_.queue().holds_data();
  }

  // The hash of data that all of `group` must have.
  [[gnu::noinline]] void add_data(const ReplicaGroup& group, Digest hash, const CallSite& site) {
    lineage_.local = mix(lineage_.local, hash);
    const Index ranks = group_size(group.mesh->grid().layout, group.axes);
    if (ranks == 1) return;
    const ReplicaDigests::Entry entry{group, {hash, hash}};
    if (ranks == group.mesh->size()) {
      lineage_.digests = merged(lineage_.digests, entry.digests);
    } else {
      lineage_.add_replicas(&entry, &entry + 1, MergeOrder::fixed);
    }
    lineage_.record = rank_.log().add(lineage_.record, hash, group, site);
  }

  // x's replicas must hold what x does.
  void add_data(const TensorImpl& x) { add_data({&x.mesh, replica_axes(x.layout)}, digest_of(x), *site_); }

  // For a tensor of which each rank gives its own piece or term.
  [[gnu::noinline]] void add_source_of_pieces(const DeviceMesh& mesh, const Layout& layout) {
    if (group_size(layout, replica_axes(layout)) == mesh.size()) return;
    const Digests source{mix_index(1, site_->where.line), mix_index(1, mesh.count_source_of_pieces())};
    lineage_.digests = merged(lineage_.digests, source);
  }

  // With what has been added so far.
  [[gnu::noinline]] Lineage lineage() const {
    Lineage result = lineage_;
    result.digests = merged(result.digests, {arguments_, arguments_});
    result.local = is_recomputed() ? mix(result.local, arguments_) : 0;
    return result;
  }

  // The same for a result on `mesh`, with the operation in the log. One that keeps the value keeps the digests too.
  [[gnu::noinline]] Lineage lineage_on(const DeviceMesh& mesh) const {
    Lineage result = lineage();
    if (mesh.grid().layout.axes == 0) return {.local = result.local};
    if (arguments_ != 0)
      result.record = rank_.log().add(result.record, result.digests.by_line, {&mesh, ~Mask{0}}, *site_);
    return result;
  }

  void finish(TensorImpl& result) const {
    if (rank_.keeps_lineage()) result.lineage = lineage_on(result.mesh);
  }

  // Makes a collective compare the lineage of the operation that it is part of.
  [[gnu::noinline]] static void sign(Call& call, Rank& rank) {
    if (rank.op_scope() == nullptr) return;
    const Lineage lineage = rank.op_scope()->lineage();
    const Transfer& transfer = *call.transfer;
    call.lineage = lineage.term_among(transfer.own().rank, {transfer.self, static_cast<Index>(transfer.members.size())},
                                      &transfer);
    call.ancestors = &rank.log();
    call.last_ancestor = lineage.record;
  }

 private:
  OpScope* enter(Rank& rank) { return std::exchange(rank.op_scope(), rank.keeps_lineage() ? this : nullptr); }
  bool is_recomputed() const { return rank_.gradients().recomputed_from >= 0; }

  Rank& rank_;
  OpScope* outer_;
  const CallSite* site_ = nullptr;
  Digest arguments_ = 0;
  Lineage lineage_;
};

// The library has written x. What a user writes into memory that x exposes counts from here.
inline void note_written(TensorImpl& x) {
  if (x.digest_when_exposed != 0 && x.is_watched()) x.digest_when_exposed = digest_of(x);
}

}  // namespace typeshard::detail

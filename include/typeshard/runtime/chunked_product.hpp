// Overlaps a product with the all-gather before it, or the reduction after it: one chunk travels while another is
// multiplied. It uses only `Transport::start`, so every device and transport has it.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/runtime/local_product.hpp"
#include "typeshard/runtime/redistribute.hpp"
#include "typeshard/runtime/slicing.hpp"
#include "typeshard/sharding/product_labels.hpp"

namespace typeshard::detail {

// How a redistribution of one step is divided: every rank's part of it into `count` chunks along `dim`.
struct Chunks {
  static constexpr Index most = 4;

  // 0 if it is best done whole.
  Index count = 0;
  int dim = 0;
  Step step{};

  explicit operator bool() const { return count > 0; }
  Chunk operator[](Index index) const { return {.dim = dim, .index = index, .count = count}; }
};

// For a move of tensor t of a product. It depends only on global facts, so all ranks decide alike.
TYPESHARD_COLD inline Chunks chunks_of(const DeviceMesh& mesh, const Layout& from, const Layout& to,
                                       const ProductLabels& labels, int t) {
  const Route route = route_between(from, to);
  const Step& step = route.step[0];
  if (route.count != 1 || from.dims == 0 || !(reduces(step.kind) || step.kind == Collective::all_gather)) return {};
  const ChunkSize least = mesh.rank().chunk_size(mesh, step.axes);
  if (least.rows == 0) return {};
  const Layout& split = reduces(step.kind) ? step.to : step.from;
  const Box part = largest_box(split);
  const auto size_along = [&](Mask dims) {
    Index size = 1;
    for (int d = 0; d < part.dims; ++d) size *= has(dims, d) ? part.extent[d] : 1;
    return size;
  };
  Mask scattered = 0;
  for (int a = 0; a < split.axes; ++a) {
    if (has(step.axes, a) && split.placement[a].is_shard()) scattered |= bit(split.placement[a].dim);
  }
  Mask dims = labels.dims_like(t, first_of(scattered));
  for (int d = 0; d < part.dims && scattered == 0; ++d) {
    if (size_along(dims) < Chunks::most * least.rows && size_along(labels.dims_like(t, d)) > size_along(dims)) {
      dims = labels.dims_like(t, d);
    }
  }
  // A gather's first chunk travels while this rank's own block is multiplied, which takes longer among few ranks.
  const Index most = reduces(step.kind) ? Chunks::most : min(Chunks::most, group_size(from, step.axes));
  const Index count = min(most, min(size_along(dims) / least.rows, part.count * size_of(from.dtype) / least.bytes));
  if ((scattered & ~dims) != 0 || count < (scattered != 0 ? 1 : 2)) return {};
  // The outermost that divides about evenly, since its chunks are contiguous.
  int dim = first_of(dims);
  for (int d = dim + 1; d < part.dims; ++d) {
    const bool is_even = part.extent[dim] % count == 0 || part.extent[dim] >= 4 * count;
    if (has(dims, d) && !is_even && part.extent[d] > part.extent[dim]) dim = d;
  }
  if (labels.of[t][dim] == ProductLabels::broadcast) return {};
  return {min(count, part.extent[dim]), dim, step};
}

// Runs the part of `product` that reads or writes `part`, which is a block of its tensor t.
[[gnu::noinline]] inline void multiply_part(LocalProduct product, const ProductLabels& labels, int t, Array part) {
  const Array whole = product.piece[product.output];
  for (int u = 0; u < 4; ++u) {
    Array& piece = product.piece[u];
    if (u == t || !piece) continue;
    const Box box = labels.matching(u, piece->box, t, part->box);
    piece = u == product.output && !product.adds ? room_for_block(*piece, box, product.site)
                                                 : block_of(*piece, box, product.site);
  }
  product.piece[t] = std::move(part);
  product.run();
  if (t != product.output) store_block(*product.piece[product.output], *whole);
}

// The transfers of one redistribution in chunks. `mesh.traffic()` counts them as the one collective.
class ChunkedMove {
 public:
  const Array& result() const { return result_; }

 protected:
  ChunkedMove(Array source, const Layout& to, const Chunks& chunks, const CallSite& site)
      : source_(std::move(source)), result_(allocate(source_->mesh, to, site)), chunks_(chunks), site_(site) {
    Traffic& traffic = source_->rank().traffic();
    traffic.collectives += 1;
    traffic.bytes_received += elements_received(chunks.step, source_->mesh.coordinate()) * source_->element_size();
  }

  void start(Index index, const TensorImpl& from, const Array& into, Request request) {
    const Chunk chunk = chunks_[index];
    request.chunk = &chunk;
    request.overlaps_product = true;
    work_[index] = AsyncWork(from, request, &into, Overlap::with_compute, site_);
  }

  Index members() const { return group_size(chunks_.step.from, chunks_.step.axes); }
  Index self() const { return index_in_group(chunks_.step.from, chunks_.step.axes, source_->mesh.coordinate()); }
  Box box_of_member(const Layout& layout, Index member) const {
    return box_of(layout, group_member(layout, chunks_.step.axes, source_->mesh.coordinate(), member));
  }

  Array source_;
  Array result_;
  Chunks chunks_;
  CallSite site_;
  AsyncWork work_[Chunks::most];
};

// An all-gather that is under way. Its result holds valid data only after `for_each_block`.
class ChunkedGather : public ChunkedMove, public Counted {
 public:
  TYPESHARD_COLD ChunkedGather(const Array& x, const Layout& to, const Chunks& chunks, Digest purpose,
                               const CallSite& site)
      : ChunkedMove(snapshot(*x, site), to, chunks, site) {
    for (Index i = 0; i < chunks.count; ++i) {
      start(i, *block_of(*source_, chunks[i].of(source_->box), site), result_, {x->mesh, to, nullptr, purpose});
    }
  }

  const Chunks& chunks() const { return chunks_; }
  // Needs no wait.
  Array own_block() const { return block_of(*source_, intersect(source_->box, result_->box), site_); }

  // A block of the result that lies in chunk number `index`.
  Array block(Index index, const Box& box) {
    if (work_[index].result()) work_[index].wait(site_);
    return block_of(*result_, box, site_);
  }

  // Visits the result in blocks, as they arrive. The first is this rank's own, even if that is empty. With
  // `same_blocks`, that is cut as its peers get it, so that ranks which repeat a product have GEMMs of the same sizes.
  template <std::invocable<Array> Visit>
  void for_each_block(Visit visit, bool same_blocks = false) {
    if (!same_blocks) visit(own_block());
    for (Index i = 0; i < chunks_.count && same_blocks; ++i) {
      visit(block_of(*source_, intersect(chunks_[i].of(source_->box), result_->box), site_));
    }
    for (Index i = 0; i < chunks_.count; ++i) {
      for (Index member = 0; member < members(); ++member) {
        if (member == self()) continue;
        visit(block(i, intersect(chunks_[i].of(box_of_member(source_->layout, member)), result_->box)));
      }
    }
  }

  // Whether every block adds to all of a product's output, if the result is its tensor t.
  bool is_summed_over(const ProductLabels& labels, int t, int output) const {
    return labels.dim_of(output, labels.of[t][chunks_.dim]) < 0;
  }

  // The product's output has memory.
  void multiply_block(LocalProduct& product, const ProductLabels& labels, int t, const Array& block) const {
    multiply_part(product, labels, t, block);
    product.adds = product.adds || is_summed_over(labels, t, product.output);
  }

  TYPESHARD_COLD void multiply(LocalProduct product, const ProductLabels& labels, int t, bool same_blocks = false) {
    for_each_block([&](const Array& block) { multiply_block(product, labels, t, block); }, same_blocks);
  }
};

// Computes a product's first operand in blocks, each just before it is needed.
struct OperandSource {
  // The block that goes into `of_output`, which lies in chunk number `index`, or is -1 for this rank's own piece.
  virtual Array block_for(const Box& of_output, Index index) = 0;

 protected:
  ~OperandSource() = default;
};

// A product whose output is reduced as it is computed. The output, which has memory, holds nothing of use afterwards.
class ChunkedReduction : public ChunkedMove {
 public:
  TYPESHARD_COLD ChunkedReduction(LocalProduct product, const ProductLabels& labels, const Request& request,
                                  const Chunks& chunks, OperandSource* operand = nullptr)
      : ChunkedMove(terms_on(request.mesh, *product.piece[product.output], chunks), request.layout, chunks,
                    product.site) {
    const bool scatters = chunks.step.kind == Collective::reduce_scatter;
    // This rank's term of its own piece need not travel, so it is computed last, while the others' terms do, and is
    // zero in the collective. In 16 bits, adding it afterwards would round a sum of three or more terms twice.
    const bool adds_own_last = scatters && (source_->element_size() > 2 || members() == 2);
    const auto multiply = [&](const Array& term, Index index) {
      if (operand != nullptr) product.piece[0] = operand->block_for(term->box, index);
      multiply_part(product, labels, product.output, term);
    };
    Array sums[Chunks::most];
    for (Index i = 0; i < chunks.count; ++i) {
      for (Index member = 0; member < (scatters ? members() : 1); ++member) {
        const Box box = chunks[i].of(box_of_member(request.layout, member));
        const Array term = room_for_block(*source_, box, site_);
        if (adds_own_last && member == self()) {
          fill_identity(*term, Reduction::sum);
        } else {
          multiply(term, scatters && member == self() ? -1 : i);
        }
        store_block(*term, *source_);
      }
      sums[i] = room_for_block(*result_, chunks[i].of(result_->box), site_);
      start(i, *source_, sums[i], request);
    }
    Array own;
    if (adds_own_last) {
      own = allocate(request.mesh, request.layout, result_->box, site_);
      multiply(own, -1);
    }
    for (Index i = 0; i < chunks.count; ++i) store_block(*work_[i].wait(site_), *result_);
    if (own) result_ = product.add(std::move(own), result_, site_);
  }

 private:
  // The product may run on another view of the mesh, on which the pieces are the same.
  static Array terms_on(const DeviceMesh& mesh, const TensorImpl& terms, const Chunks& chunks) {
    return alias(terms, mesh, chunks.step.from, terms.box);
  }
};

}  // namespace typeshard::detail

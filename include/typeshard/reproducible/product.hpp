// The pairwise product of gemm.hpp, where ranks split k. Each sums the largest subtrees that it has, and the ranks then
// exchange those sums and finish the tree.
#pragma once

#include <algorithm>
#include <vector>

#include "typeshard/reproducible/gemm.hpp"
#include "typeshard/runtime/neighbor_exchange.hpp"

namespace typeshard::detail::reproducible {

// Who sums what. Every rank of the group works out the same plan.
struct SumPlan {
  struct Subtree {
    Index first_block, blocks;
    Index member;
    // Where it starts in that member's part of k; -1 for a block that is cut between runs.
    Index local;
  };
  // Part of a cut block, which goes to the member that has the block's first element.
  struct Fragment {
    Index first, depth;
    Index member, local, member_depth;
  };

  SumPlan(const SummedDims& k, Mask group)
      : mesh(k.x->mesh), axes(group), depth(product(k.x->layout.extent, k.begin, k.end)) {
    const Layout& layout = k.x->layout;
    const auto along_k = [&](const Box& box) {
      Box part{k.end - k.begin, product(box.extent, k.begin, k.end)};
      std::copy(box.offset + k.begin, box.offset + k.end, part.offset);
      std::copy(box.extent + k.begin, box.extent + k.end, part.extent);
      return part;
    };
    for (Index m = 0; m < members; ++m) {
      const Box piece = along_k(box_of(layout, at(m)));
      for_each_run(copy_between(along_k(whole_box(layout)), piece), 0, piece.count,
                   [&](Index first, Index local, Index count) { add_run({first, count, m, local, piece.count}); });
    }
    std::ranges::sort(subtrees, {}, &Subtree::first_block);
  }

  Coordinate at(Index member) const { return group_member(mesh.grid().layout, axes, mesh.coordinate(), member); }
  Index depth_of(const Subtree& tree) const {
    return min(tree.blocks * block_depth, depth - tree.first_block * block_depth);
  }

  const DeviceMesh& mesh;
  Mask axes;
  Index depth;
  Index members = group_size(mesh.grid().layout, axes);
  Index self = index_in_group(mesh.grid().layout, axes, mesh.coordinate());
  std::vector<Subtree> subtrees;
  std::vector<Fragment> fragments;

 private:
  void add_run(const Fragment& run) {
    const Index end = run.first + run.depth;
    const auto cut = [&](Index from, Index to) {
      fragments.push_back({from, to - from, run.member, run.local + from - run.first, run.member_depth});
    };
    Index block = ceil_div(run.first, block_depth);
    if (run.first % block_depth != 0) cut(run.first, min(block * block_depth, end));
    for (Index blocks = 1; block * block_depth < end; block += blocks) {
      const Index first = block * block_depth;
      if (end < depth && first + block_depth > end) {
        cut(first, end);
        return subtrees.push_back({block, 1, run.member, -1});
      }
      // The last subtree may lack blocks.
      const auto fits = [&](Index size) {
        return end == depth ? first + size / 2 * block_depth < end : first + size * block_depth <= end;
      };
      for (blocks = 1; block % (2 * blocks) == 0 && fits(2 * blocks);) blocks *= 2;
      subtrees.push_back({block, blocks, run.member, run.local + first - run.first});
    }
  }
};

template <std::floating_point V, Floating W>
class SplitProduct {
 public:
  SplitProduct(const SumPlan& plan, Transpose how, const cpu::Gemm<V, W>& g, const CallSite& site)
      : plan_(plan), how_(how), g_(g), site_(site) {}

  void run() const {
    const Index own = std::ranges::count(plan_.subtrees, plan_.self, &SumPlan::Subtree::member);
    const Array sums = room(dtype_of<V>, own * size_);
    multiply(sums->as<V>());
    // As in an all-reduce: every rank finishes a small result, and a slice of a large one.
    const bool is_sliced = size_ >= 8192;
    const auto slice = [&](Index member) {
      return is_sliced ? piece_of({0, size_}, plan_.members, member) : Range{0, size_};
    };
    const Range mine = slice(plan_.self);
    const Array received = room(dtype_of<V>, (std::ssize(plan_.subtrees) - own) * mine.extent);
    std::vector<V*> terms;
    std::vector<Index> counts(to_size(plan_.members));
    MessageList list(plan_.mesh, plan_.axes);
    for (Index next = 0; const SumPlan::Subtree& tree : plan_.subtrees) {
      const Index first = counts[to_size(tree.member)]++ * size_;
      if (tree.member == plan_.self) {
        for (Index m = 0; m < plan_.members; ++m)
          list.send(plan_.at(m), dense_copy(slice(m).extent, first + slice(m).offset));
        terms.push_back(sums->as<V>() + first + mine.offset);
      } else {
        list.receive(plan_.at(tree.member), dense_copy(mine.extent, first + mine.offset, next));
        terms.push_back(received->as<V>() + std::exchange(next, next + mine.extent));
      }
    }
    exchange(list, dtype_of<V>, sums->data, received->data, 0);
    finish_tree(terms, mine.extent, g_.c + mine.offset);
    if (!is_sliced) return;
    MessageList slices(plan_.mesh, plan_.axes);
    for (Index m = 0; m < plan_.members; ++m) {
      slices.send(plan_.at(m), dense_copy(mine.extent, mine.offset));
      if (m != plan_.self) slices.receive(plan_.at(m), dense_copy(slice(m).extent, slice(m).offset, slice(m).offset));
    }
    exchange(slices, dtype_of<V>, g_.c, g_.c, 1);
  }

 private:
  Array room(DType type, Index count) const { return allocate_flat(plan_.mesh, type, count, site_); }

  void exchange(const MessageList& list, DType type, const void* source, void* result, Index step) const {
    const Layout shown = with_shape(plan_.mesh.grid().layout, type, {3, {g_.m, g_.n, plan_.depth}});
    NeighborExchange(rank_, list.transfer(shown, mix_index(mix_text(0, site_.operation), step), 0))
        .run(static_cast<const std::byte*>(source), static_cast<std::byte*>(result),
             rank_.op_scope() != nullptr ? rank_.op_scope()->lineage() : Lineage{}, site_);
  }

  // This rank's subtrees, one after another.
  void multiply(V* sums) const {
    std::vector<Segment<V>> whole, cut;
    for (const SumPlan::Subtree& tree : plan_.subtrees) {
      if (tree.member != plan_.self) continue;
      const bool is_cut = tree.local < 0;
      (is_cut ? cut : whole)
          .push_back({is_cut ? std::ssize(cut) * block_depth : tree.local, plan_.depth_of(tree), sums});
      sums += size_;
    }
    if (!plan_.fragments.empty()) {
      const Index depth = std::ssize(cut) * block_depth;
      const Array a = gather_fragments(g_.a, g_.m, true, depth, 2),
                  b = gather_fragments(g_.b, g_.n, how_ == Transpose::nt, depth, 3);
      const cpu::Gemm<V, W> g{
          g_.m,    g_.n,    depth, a->as<V>(), depth, b->as<W>(), how_ == Transpose::nt ? depth : g_.n,
          nullptr, nullptr, g_.n};
      multiply_segments<V>(rank_, how_, g, cut, site_);
    }
    multiply_segments<V>(rank_, how_, g_, whole, site_);
  }

  // An operand's part of the cut blocks that this rank sums, which are `depth` deep in all.
  template <Floating T>
  Array gather_fragments(const T* operand, Index count, bool is_k_last, Index depth, Index step) const {
    MessageList list(plan_.mesh, plan_.axes);
    std::vector<Index> own;
    for (const SumPlan::Subtree& tree : plan_.subtrees) {
      if (tree.member == plan_.self && tree.local < 0) own.push_back(tree.first_block);
    }
    for (const SumPlan::Fragment& part : plan_.fragments) {
      const Index block = part.first / block_depth;
      const Index owner = std::ranges::lower_bound(plan_.subtrees, block, {}, &SumPlan::Subtree::first_block)->member;
      const Index to = (std::ranges::lower_bound(own, block) - own.begin()) * block_depth + part.first % block_depth;
      // The sender does not know the receiver's stride, and need not.
      Copy copy = is_k_last
                      ? strided_rows(count, part.depth, part.member_depth, owner == plan_.self ? depth : part.depth)
                      : dense_copy(count * part.depth);
      copy.offset[0] = part.local * (is_k_last ? 1 : count);
      copy.offset[1] = to * (is_k_last ? 1 : count);
      if (part.member == plan_.self) list.send(plan_.at(owner), copy);
      if (owner == plan_.self) list.receive(plan_.at(part.member), copy);
    }
    Array blocks = room(dtype_of<T>, count * depth);
    exchange(list, dtype_of<T>, operand, blocks->data, step);
    return blocks;
  }

  // Overwrites the terms, which are in the order of the subtrees.
  void finish_tree(std::vector<V*>& terms, Index count, V* out) const {
    if (terms.size() == 1) std::copy_n(terms[0], count, out);
    std::vector<Index> blocks(terms.size());
    for (std::size_t i = 0, top = 0; i < terms.size(); ++i, ++top) {
      const bool is_last = i + 1 == terms.size();
      terms[top] = terms[i];
      blocks[top] = plan_.subtrees[i].blocks;
      for (; top > 0 && (is_last || blocks[top - 1] == blocks[top]); blocks[--top] *= 2) {
        add_arrays(rank_.queue(), count, is_last && top == 1 ? out : terms[top - 1], terms[top - 1], terms[top]);
      }
    }
  }

  const SumPlan& plan_;
  Transpose how_;
  const cpu::Gemm<V, W>& g_;
  const CallSite& site_;
  Rank& rank_ = plan_.mesh.rank();
  Index size_ = g_.m * g_.n;
};

// Between float or double and the types whose arithmetic is done in it.
inline Array converted(const Array& x, DType to, const CallSite& site) {
  const bool is_double = x->layout.dtype == DType::f64 || to == DType::f64;
  return is_double ? autograd::GradKernelsIn<Cpu, double>::convert(x, to, site)
                   : autograd::GradKernelsIn<Cpu, float>::convert(x, to, site);
}

// Calls visit(V{}), for the type in which such elements are computed.
template <class Visit>
void with_wide_type(DType type, Visit visit) {
  type == DType::f64 ? visit(double{}) : visit(float{});
}

// The same for their own type.
template <class Visit>
void with_type(DType type, Visit visit) {
  with_wide_type(type, [&]<class V>(V /*type*/) { autograd::GradKernelsIn<Cpu, V>::with_type(type, visit); });
}

// Of operands in their wide type, but for b, and into a c of that type.
template <std::floating_point V, Floating W>
void multiply_wide(Rank& rank, const UntypedProduct& p, const SummedDims& k, const CallSite& site) {
  const cpu::Gemm<V, W> g{p.m,
                          p.n,
                          p.k,
                          static_cast<const V*>(p.a),
                          p.k,
                          static_cast<const W*>(p.b),
                          p.how == Transpose::nt ? p.k : p.n,
                          nullptr,
                          static_cast<V*>(p.c),
                          p.n};
  const Mask axes = k.x != nullptr ? axes_splitting(k.x->layout, dim_range(k.begin, k.end)) : 0;
  if (axes != 0 && group_size(k.x->layout, axes) > 1 && product(k.x->layout.extent, k.begin, k.end) > 0) {
    return SplitProduct<V, W>(SumPlan(k, axes), p.how, g, site).run();
  }
  if (p.k == 0) return cpu::fill_zero(g.c, p.m * p.n);
  const Segment<V> all{0, p.k, g.c};
  multiply_segments<V>(rank, p.how, g, {&all, 1}, site);
}

// The bias, or what c held, is added to the finished sum, which is then rounded once.
inline void gemm(Rank& rank, UntypedProduct p, const SummedDims& k, const CallSite& site) {
  if (p.m == 0 || p.n == 0) return;
  const DType wide = wide_type(p.x);
  const auto widened = [&](const void*& data, DType type, Index count) {
    if (type == wide) return Array();
    const Layout flat{type, 1, 0, {count}};
    Array copy =
        converted(new_array(rank.alone(), flat, whole_box(flat), {}, static_cast<std::byte*>(const_cast<void*>(data))),
                  wide, site);
    data = copy->data;
    return copy;
  };
  const Array a = widened(p.a, p.x, p.m * p.k), b = widened(p.b, p.how == Transpose::tn ? p.w : wide, p.k * p.n);
  const bool adds_later = p.accumulate && p.how != Transpose::tn;
  const Array sums = p.x != wide || adds_later ? allocate_flat(rank.alone(), wide, p.m * p.n, site) : Array();
  void* const result = sums ? std::exchange(p.c, sums->data) : p.c;
  with_wide_type(wide, [&]<class V>(V /*type*/) {
    V* c = static_cast<V*>(p.c);
    if (p.how == Transpose::tn) {
      multiply_batch(rank, p.m, p.n, p.k, static_cast<const V*>(p.a), static_cast<const V*>(p.b), c, p.accumulate,
                     site);
    } else {
      autograd::GradKernelsIn<Cpu, V>::with_type(p.w,
                                                 [&]<class W>(W /*type*/) { multiply_wide<V, W>(rank, p, k, site); });
    }
    if (p.bias != nullptr) {
      Kernels<Cpu>::map(rank.queue(), Plus{}, span_loops<2>({1, p.m, p.n}, bit(1)), c, Input<V>{c},
                        Input<V>{static_cast<const V*>(p.bias)});
    }
    if (adds_later) add_arrays(rank.queue(), p.m * p.n, static_cast<V*>(result), static_cast<V*>(result), c);
    autograd::GradKernelsIn<Cpu, V>::with_type(p.x, [&]<class X>(X /*type*/) {
      if constexpr (Half<X>)
        Kernels<Cpu>::map(rank.queue(), Identity{}, DenseLoop{p.m * p.n}, static_cast<X*>(result), Input<V>{c});
    });
  });
}

}  // namespace typeshard::detail::reproducible

// Routed experts. Every rank gets all the tokens, and computes its own experts' rows in the tokens' order. Each token
// then sums its experts' results in the order in which it chose them.
#pragma once

#include <vector>

#include "typeshard/ops/swiglu_cpu.hpp"
#include "typeshard/reproducible/exact_sum.hpp"
#include "typeshard/reproducible/gradients.hpp"

namespace typeshard::detail::reproducible {

// Operands 0 to 4 are x, the experts' ids, their weights, FC1 and FC2. A choice is one of a token's experts.
template <std::floating_point V>
class Experts {
 public:
  // All of the ids, and this rank's pieces of FC1 and FC2.
  Experts(const TensorImpl& ids, const TensorImpl& fc1, const TensorImpl& fc2, ExpertGemm quantized,
          const CallSite& site)
      : fc1_(fc1),
        fc2_(fc2),
        quantized_(quantized),
        site_(site),
        top_k_(ids.box.extent[ids.box.dims - 1]),
        tokens_(product(ids.box.extent, 0, ids.box.dims - 1)),
        choices_(to_size(fc1.box.extent[0])) {
    for (Index choice = 0; choice < ids.box.count; ++choice) {
      const Index id = ids.as<Index>()[choice], own = id - fc1.box.offset[0];
      if (id < 0 || id >= fc1.layout.extent[0])
        refuse(rank_.index(), site, {rule::id_outside, {{Label::global, fc1.layout.extent[0]}}}, {});
      if (own < 0 || own >= fc1.box.extent[0]) continue;
      choices_[to_size(own)].push_back(choice);
      ++rows_;
    }
  }

  // Returns FC1's output for this rank's rows, and every choice's result.
  std::pair<Array, Array> forward(const V* x, const V* weights, V* y) const {
    const Array all_pairs = matrix(rows_, 2 * features_);
    const Array results = for_each_expert([&](Index e, Index first, Index rows) {
      V* pairs = all_pairs->as<V>() + first * 2 * features_;
      multiply(Transpose::nt, fc1_, e, rows, gathered(e, x, nullptr)->template as<V>(), pairs, {});
      Array out = matrix(rows, hidden_);
      multiply(Transpose::nt, fc2_, e, rows, gated(rows, pairs)->template as<V>(), out->as<V>(),
               {&fc2_, 2, fc2_.box.dims});
      return out;
    });
    combine(*results, weights, y);
    return {all_pairs, results};
  }

  // `d_fc1` and `d_fc2` may be null.
  void backward(const V* dy, const V* x, const V* weights, const V* all_pairs, V* dx, RunningSum* d_fc1,
                RunningSum* d_fc2) const {
    const Array terms = for_each_expert([&](Index e, Index first, Index rows) {
      const V* pairs = all_pairs + first * 2 * features_;
      const Array d_out = gathered(e, dy, weights), d_gated = matrix(rows, features_),
                  d_pairs = matrix(rows, 2 * features_);
      if (d_fc2 != nullptr)
        d_fc2->add_products<V>(e, hidden_, features_, rows, d_out->as<V>(), gated(rows, pairs)->template as<V>());
      multiply(Transpose::nn, fc2_, e, rows, d_out->as<V>(), d_gated->as<V>(), {});
      run_kernel<Cpu>(rank_.queue(), GluGradient<V>{rows, features_, block_, pairs, nullptr, d_gated->as<V>(),
                                                    d_pairs->as<V>(), nullptr});
      if (d_fc1 != nullptr)
        d_fc1->add_products<V>(e, 2 * features_, hidden_, rows, d_pairs->as<V>(),
                               gathered(e, x, nullptr)->template as<V>());
      Array d_rows = matrix(rows, hidden_);
      multiply(Transpose::nn, fc1_, e, rows, d_pairs->as<V>(), d_rows->as<V>(), {&fc1_, 1, fc1_.box.dims - 1});
      return d_rows;
    });
    combine(*terms, nullptr, dx);
  }

  void weights_backward(const V* dy, const V* results, V* d_weights) const {
    for (Index token = 0; token < tokens_; ++token) {
      const Index first = token * top_k_;
      gemm(rank_,
           {Transpose::nt, dtype_of<V>, dtype_of<V>, 1, top_k_, hidden_, dy + token * hidden_,
            results + first * hidden_, nullptr, d_weights + first},
           {}, site_);
    }
  }

 private:
  Array matrix(Index rows, Index length) const { return allocate_flat(fc1_.mesh, dtype_of<V>, rows * length, site_); }

  // Collective: a row for every choice, from those that visit(expert, first row, rows) gives for each of this rank's.
  template <class Visit>
  Array for_each_expert(Visit visit) const {
    const Array all = matrix(tokens_ * top_k_, hidden_);
    fill_identity(*all, Reduction::sum);
    for (Index e = 0, first = 0; e < std::ssize(choices_); first += std::ssize(choices_[to_size(e++)])) {
      if (choices_[to_size(e)].empty()) continue;
      const Array rows = visit(e, first, std::ssize(choices_[to_size(e)]));
      for (const V* row = rows->as<V>(); const Index choice : choices_[to_size(e)]) {
        std::copy_n(std::exchange(row, row + hidden_), hidden_, all->as<V>() + choice * hidden_);
      }
    }
    return merge(all, axes_splitting(fc1_.layout, bit(0)), site_);
  }

  // The rows of an expert's tokens, times their weights if those are given.
  Array gathered(Index e, const V* x, const V* weights) const {
    Array rows = matrix(std::ssize(choices_[to_size(e)]), hidden_);
    for (V* row = rows->as<V>(); const Index choice : choices_[to_size(e)]) {
      Kernels<Cpu>::map(rank_.queue(), Times{}, DenseLoop{hidden_}, std::exchange(row, row + hidden_),
                        Input<V>{x + choice / top_k_ * hidden_},
                        Input<V>{nullptr, weights != nullptr ? weights[choice] : 1});
    }
    return rows;
  }

  Array gated(Index rows, const V* pairs) const {
    Array out = matrix(rows, features_);
    if (features_ > 0)
      run_kernel<Cpu>(rank_.queue(), Glu<V>{rows, features_, block_, pairs, pairs + block_, 2 * features_, nullptr,
                                            out->as<V>(), features_});
    return out;
  }

  void multiply(Transpose how, const TensorImpl& weight, Index e, Index rows, const V* a, V* c,
                const SummedDims& summed) const {
    Index n = &weight == &fc1_ ? 2 * features_ : hidden_, k = &weight == &fc1_ ? hidden_ : features_;
    if (how == Transpose::nn) std::swap(n, k);
    UntypedProduct p{how, dtype_of<V>, weight.layout.dtype, rows, n, k, a, nullptr, nullptr, c};
    if (quantized_ != nullptr) return quantized_(weight, e, p, summed, site_);
    p.b = weight.data + e * n * k * weight.element_size();
    gemm(rank_, p, summed, site_);
  }

  void combine(const TensorImpl& rows, const V* weights, V* y) const {
    cpu::fill_zero(y, tokens_ * hidden_);
    const auto add = vectorized([](const auto& sum, const auto& row, const auto& weight)
                                    TYPESHARD_KERNEL_LAMBDA { return sum + row * weight; });
    for (Index choice = 0; choice < tokens_ * top_k_; ++choice) {
      V* sum = y + choice / top_k_ * hidden_;
      Kernels<Cpu>::map(rank_.queue(), add, DenseLoop{hidden_}, sum, Input<V>{sum},
                        Input<V>{rows.as<V>() + choice * hidden_},
                        Input<V>{nullptr, weights != nullptr ? weights[choice] : 1});
    }
  }

  const TensorImpl &fc1_, &fc2_;
  ExpertGemm quantized_;
  const CallSite& site_;
  Rank& rank_ = fc1_.rank();
  Index top_k_, tokens_;
  Index hidden_ = fc2_.box.extent[1];
  Index features_ = product(fc2_.box.extent, 2, fc2_.box.dims);
  // Of gates that lie together.
  Index block_ = fc2_.box.extent[fc2_.box.dims - 1];
  // For each of this rank's experts.
  std::vector<std::vector<Index>> choices_;
  Index rows_ = 0;
};

// Keeps x, the ids, the weights, FC1's output and the choices' results.
inline void experts_forward(OpCall& call, Array (&kept)[5], ExpertGemm quantized) {
  const CallSite& site = call.site;
  call.promise_results();
  for (int k = 0; k < (quantized != nullptr ? 3 : 5); ++k) {
    // Replicas of the experts share them out, unless that would repack them.
    const Layout& given = call.given(k)->layout;
    call.slice(k, k < 3 ? with_placements(given, {}) : split_instead(given, replica_axes(given), bit(0)));
    if (k < 3) kept[k] = call.operand(k);
  }
  const Layout& layout = kept[0]->layout;
  const Array x = converted(kept[0], wide_type(layout.dtype), site), y = allocate(call.mesh, x->layout, site);
  with_wide_type(layout.dtype, [&]<class V>(V /*type*/) {
    std::tie(kept[3], kept[4]) = Experts<V>(*kept[1], *call.operand(3), *call.operand(4), quantized, site)
                                     .forward(x->as<V>(), kept[2]->as<V>(), y->as<V>());
  });
  call.result() = converted(y, layout.dtype, site);
}

// FC1 and FC2 are saved before those.
inline void experts_backward(RunningSums& sums, BackwardContext& grad, ExpertGemm quantized) {
  const CallSite& site = grad.site();
  const Array* kept = grad.saved + 2;
  const DType wide = kept[2]->layout.dtype;
  const Array dy = converted(grad.dy[0], wide, site), x = converted(kept[0], wide, site);
  const Array dx = allocate(dy->mesh, dy->layout, site), d_weights = allocate(dy->mesh, kept[2]->layout, site);
  const auto with_sum = [&](int k, const auto& use) {
    if (!grad.needs_gradient(k)) return use(nullptr);
    sums.with_sum(grad.destination(k), {RunningSum::Kind::experts}, grad.saved[0]->mesh, as_type(grad.layout(k), wide),
                  site, [&](RunningSum& sum) { use(&sum); });
  };
  with_wide_type(wide, [&]<class V>(V /*type*/) {
    const Experts<V> experts(*kept[1], *grad.saved[0], *grad.saved[1], quantized, site);
    with_sum(3, [&](RunningSum* d_fc1) {
      with_sum(4, [&](RunningSum* d_fc2) {
        experts.backward(dy->as<V>(), x->as<V>(), kept[2]->as<V>(), kept[3]->as<V>(), dx->as<V>(), d_fc1, d_fc2);
      });
    });
    if (grad.needs_gradient(2)) experts.weights_backward(dy->as<V>(), kept[4]->as<V>(), d_weights->as<V>());
  });
  grad.accumulate(0, dx);
  grad.accumulate(2, d_weights);
}

}  // namespace typeshard::detail::reproducible

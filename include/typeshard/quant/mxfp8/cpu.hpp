// The CPU's MXFP8 GEMM.
#pragma once

#include "typeshard/backend/cpu/gemm.hpp"
#include "typeshard/quant/mxfp8/cpu_codec.hpp"

namespace typeshard::detail {
namespace cpu {

// sums(r, j) = the dot product of row r of A, which is decoded and dense, with row j of B.
struct BlockDots {
  Index rows, columns, blocks;
  const float* a;
  const mx::Block* b;
  float* sums;
};

// B is decoded in registers, once for `Rows` rows; those past the last repeat it.
template <int Rows>
struct MultiplyBlocks {
  template <int Bytes>
  TYPESHARD_INLINE static void run(const BlockDots* arguments) {
    constexpr int w = Bytes / 4;
    constexpr int vectors = mx::block_values / w;
    using V = Vec<float, w>;
    const BlockDots p = *arguments;
    const float* a[Rows];
    for (int r = 0; r < Rows; ++r) a[r] = p.a + min(r, p.rows - 1) * p.blocks * mx::block_values;
    for (Index j = 0; j < p.columns; ++j) {
      const mx::Block* row = p.b + j * p.blocks;
      V sums[Rows] = {};
      for (Index b = 0; b < p.blocks; ++b) {
        V values[vectors];
        prefetch(row + b, prefetch_distance);
        decode_values<w>(row[b], values);
        const float scale = scale_values.at[row[b].scale];
        TYPESHARD_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* x = a[r] + b * mx::block_values;
          V part = values[0] * load<w>(x);
          TYPESHARD_UNROLL
          for (int i = 1; i < vectors; ++i) part += values[i] * load<w>(x + Index{i} * w);
          sums[r] += part * scale;
        }
      }
      TYPESHARD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if (r < p.rows) p.sums[r * p.columns + j] = horizontal_sum(sums[r]) * mx::half_factor;
      }
    }
  }
};

// Some rows of A at a time are decoded. Few of them read B in place; many, a decoded panel of it at a time.
template <mx::Quantizable X>
class BlockProduct {
  static constexpr Index panel = 64;
  static constexpr int dot_rows = 4;
  static constexpr Index few_rows = 16;

 public:
  BlockProduct(const mx::Product<X>& p, Isa isa) : p_(p), isa_(isa) {}

  Index workspace_bytes() const { return (decoded_elements() + threads_ * thread_elements_) * bytes_of<float>; }

  // `workspace` holds the rows of A, and for each thread their sums, the panel, and what the plain product needs.
  void run(float* workspace) const {
    for (Index i = 0; i < p_.m; i += height_) {
      const Index rows = min(height_, p_.m - i);
      in_parallel(rows * p_.blocks, 1024, [&](Index begin, Index end) {
        dispatch_on<DecodeBlocks>(isa_, end - begin, p_.a + i * p_.blocks + begin,
                                  workspace + begin * mx::block_values);
      });
      in_parallel(threads_, 1, [&](Index begin, Index end) {
        float* own = workspace + decoded_elements() + begin * thread_elements_;
        const Index panels = ceil_div(p_.n, panel);
        for (Index j = panels * begin / threads_; j < panels * end / threads_; ++j) {
          multiply_panel(i, rows, j * panel, workspace, own);
        }
      });
    }
  }

 private:
  Index decoded_elements() const { return height_ * depth_; }

  // Without `sums`, only its sizes are of use.
  Gemm<float, float> decoded(Index rows, Index columns, const float* a, float* sums) const {
    const float* b = sums != nullptr ? sums + height_ * panel : nullptr;
    return {rows, columns, depth_, a, depth_, b, depth_, nullptr, sums, columns, false, false, 1};
  }

  Index thread_elements() const {
    Index rest = 0;
    if (p_.m > few_rows) {
      for (const Index rows : {height_, p_.m % height_}) {
        for (const Index columns : {min(panel, p_.n), p_.n % panel}) {
          rest = max(rest,
                     gemm_scratch_bytes<Order::k_last, Order::k_last>(decoded(rows, columns, nullptr, nullptr), isa_));
        }
      }
      rest += min(panel, p_.n) * depth_ * bytes_of<float>;
    }
    return height_ * panel + rest / bytes_of<float>;
  }

  void multiply_panel(Index i, Index rows, Index j, const float* a, float* sums) const {
    const Index columns = min(panel, p_.n - j);
    const mx::Block* b = p_.b + j * p_.blocks;
    if (p_.m > few_rows) {
      float* decoded_b = sums + height_ * panel;
      dispatch_on<DecodeBlocks>(isa_, columns * p_.blocks, b, decoded_b);
      gemm<Order::k_last, Order::k_last>(decoded(rows, columns, a, sums), decoded_b + min(panel, p_.n) * depth_, isa_);
    } else {
      multiply_in_place({rows, columns, p_.blocks, a, b, sums});
    }
    copy_block(isa_, rows, columns, sums, columns, p_.c + i * p_.n + j, p_.n);
  }

  void multiply_in_place(const BlockDots& all) const {
    for (Index r = 0; r < all.rows; r += dot_rows) {
      const BlockDots some{all.rows - r,       all.columns, all.blocks,
                           all.a + r * depth_, all.b,       all.sums + r * all.columns};
      if (some.rows == 1) {
        dispatch_on<MultiplyBlocks<1>>(isa_, &some);
      } else {
        dispatch_on<MultiplyBlocks<dot_rows>>(isa_, &some);
      }
    }
  }

  const mx::Product<X>& p_;
  Isa isa_;
  Index depth_ = p_.blocks * mx::block_values;
  Index height_ = even_block(p_.m, 768, 1);
  Index threads_ = min(team_size(), ceil_div(p_.n, panel));
  Index thread_elements_ = thread_elements();
};

}  // namespace cpu

template <mx::Quantizable X>
void scaled_mm(Cpu /*device*/, Rank& rank, const mx::Product<X>& p, const CallSite& site) {
  if (Reproducible* mode = rank.reproducible()) {
    const Index k = p.blocks * mx::block_values;
    const Workspace values(rank, (p.m * k + p.n * k + p.m * p.n) * Index{sizeof(float)}, site);
    float *a = reinterpret_cast<float*>(values.data()), *b = a + p.m * k, *c = b + p.n * k;
    cpu::dispatch<cpu::DecodeBlocks>(p.m * p.blocks, p.a, a);
    cpu::dispatch<cpu::DecodeBlocks>(p.n * p.blocks, p.b, b);
    const UntypedProduct decoded{Transpose::nt, DType::f32, DType::f32, p.m, p.n, k, a, b, nullptr, c};
    mode->gemm(rank, decoded, SummedDims{}, site);
    return cpu::copy_block(cpu::best_isa(), p.m, p.n, static_cast<const float*>(c), p.n, p.c, p.n);
  }
  const cpu::BlockProduct<X> product(p, cpu::best_isa());
  const Workspace workspace(rank, product.workspace_bytes(), site);
  product.run(reinterpret_cast<float*>(workspace.data()));
}

}  // namespace typeshard::detail

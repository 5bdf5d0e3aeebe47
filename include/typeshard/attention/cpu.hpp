// The CPU's attention kernels, under the names by which every device offers them.
#pragma once

#include <cstddef>

#include "typeshard/attention/cpu_blocked.hpp"
#include "typeshard/attention/cpu_rows.hpp"
#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/device.hpp"

namespace typeshard::detail::cpu::attention {

struct DotRows {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(Index rows, Index length, Wide<T>* out, const T* a, const T* b) {
    constexpr int w = width<Bytes, T>;
    for (Index row = 0; row < rows; ++row, a += length, b += length) {
      Vec<Wide<T>, w> sums{};
      for (Index i = 0; i < length; i += w) sums += load_next<w>(a + i, length - i) * load_next<w>(b + i, length - i);
      out[row] = horizontal_sum(sums);
    }
  }
};

struct AddTerm {
  template <int Bytes, Floating V>
  TYPESHARD_INLINE static void run(Index count, V* sum, const V* term) {
    constexpr int w = width<Bytes, V>;
    for (Index i = 0; i < count; i += w) {
      store_next<w>(sum + i, count - i, load_next<w>(sum + i, count - i) + load_next<w>(term + i, count - i));
    }
  }
};

// How a rank's threads share attention. Each takes a run of turns, in workspace memory of its own. A turn is one of the
// `parts` equal parts of a head, so that threads have as much to do even if they do not divide the heads.
struct Turns {
  Turns(const AttentionSizes& a, Index most_parts) {
    // Waking a thread costs about as much as this many scores.
    constexpr Index least_scores = 256;
    const Index heads = a.batch * a.heads;
    threads = min(team_size(), max(1, min(a.keys, 1 << 20) * min(heads * a.rows(), 1 << 20) / least_scores));
    while (heads * parts % threads != 0 && parts < most_parts) ++parts;
    count = heads * parts;
    threads = max(1, min(threads, count));
  }

  Index threads = 1, parts = 1, count = 0;
};

// `attend` and `differentiate` are given at least one query, and values of at least one element.
struct AttentionKernels {
  template <Floating T, Floating K>
  static Index scratch_bytes(const Attention<T, K>& a, const Attended<T>& result) {
    using FewRows = FewRowsAttention<T, K>;
    return FewRows::suits(a, result.resumes) ? bytes_for<FewRows>(a) : bytes_for<BlockedAttention<T, K>>(a);
  }

  template <Floating T, Floating K>
  static void attend(Queue& /*queue*/, const Attention<T, K>& a, const Attended<T>& result, std::byte* workspace) {
    if (FewRowsAttention<T, K>::suits(a, result.resumes)) {
      each_head<FewRowsAttention<T, K>>(a, result, workspace);
    } else {
      each_head<BlockedAttention<T, K>>(a, result, workspace);
    }
  }

  template <Floating T>
  static Index gradient_scratch_bytes(const Attention<T>& a) {
    return bytes_for<BlockedAttentionGradient<T>>(a);
  }

  // There is at least one key.
  template <Floating T>
  static void differentiate(Queue& /*queue*/, const Attention<T>& a, const AttentionGradients<T>& gradients,
                            std::byte* workspace) {
    each_head<BlockedAttentionGradient<T>>(a, gradients, workspace);
  }

  template <Floating T>
  static void dot_rows(Queue& /*queue*/, Index rows, Index length, Wide<T>* out, const T* a, const T* b) {
    in_parallel(rows, ceil_div(least_share, max(length, 1)), [=](Index begin, Index end) {
      dispatch<DotRows>(end - begin, length, out + begin, a + begin * length, b + begin * length);
    });
  }

  template <Floating V>
  static void add(Queue& /*queue*/, Index count, V* sum, const V* term) {
    in_parallel(count, least_share,
                [=](Index begin, Index end) { dispatch<AddTerm>(end - begin, sum + begin, term + begin); });
  }

  // No count is 0.
  template <Floating To, Floating From>
  static void copy_heads(Queue& /*queue*/, const HeadCounts& n, const Heads<To>& to, const Heads<const From>& from) {
    share_rows(n.batch * n.heads, n.tokens * n.length, [&](Index i) {
      copy_block(best_isa(), n.tokens, n.length, from.at(i / n.heads, 0, i % n.heads), from.token_step,
                 to.at(i / n.heads, 0, i % n.heads), to.token_step);
    });
  }

 private:
  template <class Method, Floating T, Floating K>
  static Index bytes_for(const Attention<T, K>& a) {
    return Turns(a, Method::most_parts(a)).threads * bytes_of_one<Method>(a);
  }

  template <class Method, Floating T, Floating K>
  [[gnu::noinline]] static Index bytes_of_one(const Attention<T, K>& a) {
    BumpAllocator<Wide<T>> counter(nullptr);
    const Method method(a, counter, Isa::baseline);
    return counter.bytes();
  }

  template <class Method, Floating T, Floating K, class Result>
  static void each_head(const Attention<T, K>& a, const Result& result, std::byte* workspace) {
    const Turns turns(a, Method::most_parts(a));
    const Index bytes = turns.threads > 1 ? bytes_of_one<Method>(a) : 0;
    in_parallel(turns.threads, 1, [&](Index begin, Index end) {
      BumpAllocator<Wide<T>> carver(workspace + begin * bytes);
      Method method(a, carver, best_isa());
      for (Index turn = turns.count * begin / turns.threads; turn < turns.count * end / turns.threads; ++turn) {
        const Index head = turn / turns.parts;
        method.run({head / a.heads, head % a.heads, turn % turns.parts, turns.parts}, result);
      }
    });
  }
};

}  // namespace typeshard::detail::cpu::attention

// Times attention and a SwiGLU block in bf16 on request, so that gpu.py can run PyTorch's in turn with them.
#pragma once

#include <cstdio>
#include <iostream>
#include <string>

#include "timing.hpp"
#include "typeshard/cuda.hpp"
#include "typeshard/transformer.hpp"

namespace bench {

inline typeshard::Index read_size() {
  typeshard::Index size = 0;
  if (!(std::cin >> size) || size < 1) throw typeshard::Error("a request lacks a positive size");
  return size;
}

// Prints the seconds of one of `calls` calls that are queued back to back, after one that is not timed.
void answer(const auto& mesh, typeshard::Index calls, const Work& work) {
  const auto turn = [&](typeshard::Index count) {
    for (typeshard::Index call = 0; call < count; ++call) work();
    synchronize(mesh);
  };
  turn(1);
  std::printf("%g\n", seconds_per_call([&] { turn(calls); }, 1) / static_cast<double>(calls));
  std::fflush(stdout);
}

void time_attention(const auto& mesh, typeshard::Index calls, bool with_backward) {
  using namespace typeshard;
  const Index batch = read_size();
  const Index tokens = read_size();
  const Index kv_heads = read_size();
  const Index group = read_size();
  const Index head_dim = read_size();
  const Shape<dyn, dyn, dyn, dyn, dyn> queries{batch, tokens, kv_heads, group, head_dim};
  const Shape<dyn, dyn, dyn, dyn> keys{batch, tokens, kv_heads, head_dim};
  const auto q = normal<bf16, Replicate>(mesh, queries, Key{1});
  const auto k = normal<bf16, Replicate>(mesh, keys, Key{2});
  const auto v = normal<bf16, Replicate>(mesh, keys, Key{3});
  if (!with_backward) return answer(mesh, calls, [&] { attention(q, k, v); });
  const auto dy = normal<bf16, Replicate>(mesh, queries, Key{4});
  q.requires_grad();
  k.requires_grad();
  v.requires_grad();
  answer(mesh, calls, [&] {
    backward(attention(q, k, v), dy);
    q.zero_grad();
    k.zero_grad();
    v.zero_grad();
  });
}

template <class Tp, class M>
void time_swiglu(const M& mesh, typeshard::Index calls) {
  using namespace typeshard;
  const Index tokens = read_size();
  const Index hidden = read_size();
  const Index ffn = read_size();
  const auto x = normal<bf16, Replicate>(mesh, Shape<dyn, dyn>{tokens, hidden}, Key{1});
  const auto scale = normal<bf16, Replicate>(mesh, Shape<dyn>{hidden}, Key{2});
  const SwiGluMlp<bf16, dyn, dyn, M, Tp> mlp(mesh, Shape<dyn, dyn>{hidden, ffn}, Key{3});
  answer(mesh, calls, [&] { x + mlp(rms_norm(x, scale, 1e-5)); });
}

// Each line of standard input is `swiglu CALLS TOKENS HIDDEN FFN`, or `attention` or `attention_backward` and then
// `CALLS BATCH TOKENS KV_HEADS GROUP HEAD_DIM`.
template <class Tp>
void serve_blocks(const auto& mesh) {
  for (std::string block; std::cin >> block;) {
    const typeshard::Index calls = read_size();
    if (block == "swiglu") {
      time_swiglu<Tp>(mesh, calls);
    } else if (block == "attention" || block == "attention_backward") {
      time_attention(mesh, calls, block == "attention_backward");
    } else {
      throw typeshard::Error("there is no block named " + block);
    }
  }
}

}  // namespace bench

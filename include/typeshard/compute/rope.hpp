// Rotary position embeddings of arrays.
#pragma once

#include "typeshard/attention/rope_frequencies.hpp"
#include "typeshard/attention/rules.hpp"
#include "typeshard/compute/operands.hpp"
#include "typeshard/core/fixed_array.hpp"

namespace typeshard::detail::compute {

inline constexpr Index max_rope_dim = Index{1} << 16;

template <Device D, Integer Id>
[[gnu::noinline]] Array rope_table(const Array& positions, Index head_dim, const RopeOptions& options,
                                   const CallSite& site) {
  const DeviceMesh& mesh = enter({&positions}, site);
  Rank& rank = mesh.rank();
  if (head_dim < 0 || head_dim % 2 != 0 || head_dim > max_rope_dim) {
    fail_on(rank.index(), site, "typeshard: RoPE turns pairs, so head_dim is even, and from 0 to 65536",
            join({"given ", head_dim}));
  }
  if (const char* problem = rope_problem(options))
    fail_on(rank.index(), site, join({"typeshard: RoPE's ", problem}), "");
  const FixedArray<float> frequencies(to_size(head_dim / 2));
  Digest digest = mix_index(0, static_cast<Index>(options.pairs));
  for (Index pair = 0; pair < head_dim / 2; ++pair) {
    digest = mix(digest, argument_bits(frequencies[to_size(pair)] = rope_frequency(options, pair, head_dim)));
  }
  const float amplitude = rope_amplitude(options);
  check_arguments(mesh, {digest, argument_bits(amplitude)}, site);
  Array table = allocate_result(rules::rope_rotation(positions->layout, head_dim), mesh, site);
  Kernels<D>::Rope::tabulate(rank.queue(), positions->box.count, head_dim, options.pairs, frequencies.begin(),
                             amplitude, table->as<float>(), positions->as<const Id>());
  return table;
}

template <Device D, Floating T>
Array turned(const TensorImpl& x, const TensorImpl& table, RopePairs pairs, float direction, const CallSite& site) {
  const Box& box = x.box;
  Array y = allocate(x.mesh, x.layout, box, site);
  if (box.count == 0) return y;
  const HeadCounts counts{box.extent[0], box.extent[1], product(box.extent, 2, box.dims - 1), box.extent[box.dims - 1]};
  Kernels<D>::Rope::rotate(x.rank().queue(), Turn{counts, pairs, table.as<const float>(), direction}, y->as<T>(),
                           x.as<const T>());
  return y;
}

template <Device D, Floating T>
[[gnu::noinline]] Array rope(const Array& input, const Array& rotation, RopePairs pairs, const CallSite& site) {
  const DeviceMesh& mesh = enter({&input, &rotation}, site);
  check_arguments(mesh, {static_cast<Digest>(pairs)}, site);
  const Aligned aligned = rules::rope(input->layout, rotation->layout);
  const Accepted accepted(aligned, mesh, site);
  const Array x = accepted.operand(0, input);
  const Array table = accepted.operand(1, rotation);
  Array y = turned<D, T>(*x, *table, pairs, 1, site);
  if (Tape* tape = recorder(mesh)) {
    const auto backward = [pairs](BackwardContext& pass) {
      pass.give(0, turned<D, T>(*pass.gradient(), *pass.saved(1), pairs, -1, pass.site()));
    };
    tape->record(y, {{&input, 0, x.get()}, {&rotation, bit(0), table.get()}}, backward, site);
  }
  return y;
}

}  // namespace typeshard::detail::compute

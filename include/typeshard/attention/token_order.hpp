// The positions of a sequence's tokens, as attention's mask reads them.
#pragma once

#include <cstddef>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/runtime/entry.hpp"

namespace typeshard::detail {

struct HostPositions : Counted {
  explicit HostPositions(Index count) : at(to_size(count)) {}

  FixedArray<Index> at;
  Digest digest = 0;
};

// Every rank knows the whole sequence's, so they need not travel with the keys.
struct TokenOrder {
  // Empty if each token's position is its index.
  Array listed;
  // Null if only the device knows them.
  Ref<HostPositions> on_host;

  // Of the tokens from index `first` on.
  Positions from(Index first) const {
    if (!listed) return {nullptr, nullptr, first};
    return {listed->as<const Index>() + first, on_host ? on_host->at.begin() + first : nullptr};
  }
};

[[gnu::noinline]] inline TokenOrder order_from_host(Rank& rank, const Index* positions, Index count,
                                                    const CallSite& site) {
  rank.require_current(site);
  TokenOrder order{{}, Ref<HostPositions>(new HostPositions(count))};
  bool is_plain = true;
  for (Index i = 0; i < count; ++i) {
    order.on_host->at[to_size(i)] = positions[i];
    order.on_host->digest = mix_index(order.on_host->digest, positions[i]);
    is_plain = is_plain && positions[i] == i;
  }
  if (is_plain) return order;
  order.listed = allocate(rank.alone(), Layout{DType::i64, 1, 0, {count}}, site);
  rank.queue().upload(dense_copy(count), sizeof(Index), reinterpret_cast<const std::byte*>(positions),
                      order.listed->data);
  return order;
}

// For a sequence of `tokens` on this mesh.
inline void require_order(const TokenOrder& order, const DeviceMesh& mesh, Index tokens, const CallSite& site) {
  if (!order.on_host) fail_as_empty(site);
  if (order.listed && &usable(order.listed, site).rank() != &mesh.rank()) refuse_meshes(mesh, order.listed->mesh, site);
  const auto count = static_cast<Index>(order.on_host->at.size());
  if (count != tokens) {
    fail_on(mesh.rank().index(), site, "typeshard: a CausalMask has one position for each token of the whole sequence",
            join({"given ", count, ", expected ", tokens}));
  }
}

}  // namespace typeshard::detail

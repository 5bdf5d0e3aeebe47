// A KV cache in pages, for sequences of any lengths that join and leave, and attention over a ragged batch of them.
#pragma once

#include <memory>
#include <vector>

#include "typeshard/attention/kv_cache.hpp"
#include "typeshard/attention/page_table.hpp"

namespace typeshard {
namespace detail {

// Each item is one head of one new token. Each sequence has `tokens` of them, which end at its last position.
template <Floating K, Floating T>
struct AppendToPages {
  Heads<K> to;
  const T* from;
  Index tokens, heads, length;
  const Index* last_positions;

  TYPESHARD_KERNEL void operator()(Index item) const {
    const Index sequence = item / heads / tokens, last = last_positions[sequence];
    if (last < 0) return;
    K* out = to.at(sequence, last + 1 - tokens + item / heads % tokens, item % heads);
    for (Index i = 0; i < length; ++i) out[i] = convert<K>(static_cast<Wide<T>>(from[item * length + i]));
  }
};

// A page holds each layer's keys and then its values, as [kv_heads, page_tokens, length].
struct PagedStorage {
  // [1, 0, kv_heads, head_dim]
  Layout keys;
  // The KV heads are this rank's.
  Index value_dim, heads;
  PageTable table;
};

template <Floating K>
struct PagedAttentionOp {
  static constexpr const char* name = "attention";
  static constexpr OpTraits traits{.takes_any_split = true};

  PagedStorage* cache;
  Index layer;
  AttentionOptions options;

  Aligned rule(const Layout& q, const Layout& k, const Layout& v) const {
    return rules::cached_attention(q, k, v, cache->keys);
  }
  Digest digest(const OpCall& /*call*/) const {
    return digest_of_arguments(digest_of(options), cache->table.digest(), layer);
  }

  template <Device D, Floating T>
  void forward(const Context<D>& ctx, Out<T> y, In<T> q, In<T> k, In<T> v) const {
    const bool is_captured = ctx->queue().holds_data() && !ctx->queue().can_download();
    require_step(*ctx->call, q.global_extent(attention_dim::tokens), is_captured);
    require_value_dim(*v, cache->value_dim, ctx->site);
    ctx.require(!ctx->call->is_recorded(), no_gradient_through_cache);
    const std::vector<PageTable::Row>& rows = cache->table.rows();
    // A GPU takes neighbouring single tokens in one launch, which reads their lengths from its own memory.
    const bool batches = holds_data<D> && !ctx->queue().is_host();
    const auto is_single = [&](Index r) { return std::cmp_less(r, rows.size()) && rows[to_size(r)].count == 1; };
    for (Index r = 0, token = 0, count = 1; std::cmp_less(r, rows.size()); r += count) {
      const PageTable::Row& row = rows[to_size(r)];
      Index length = row.first + row.count;
      for (count = 1; batches && is_single(r) && is_single(r + count); ++count) {
        length = max(length, rows[to_size(r + count)].first + 1);
      }
      append<D, T>(ctx, *k, 0, {r, count}, {token, row.count});
      append<D, T>(ctx, *v, 1, {r, count}, {token, row.count});
      if (y.numel() > 0) {
        const bool reads_lengths = batches && row.count == 1;
        attend<D, T>(ctx, *array_of(y), *q, {r, count}, token, is_captured ? cache->table.options().capacity : length,
                     reads_lengths);
      }
      token += count * row.count;
    }
    cache->table.finish_layer(layer, is_captured, ctx->site);
  }

 private:
  [[gnu::noinline]] void require_step(const OpCall& call, Index tokens, bool is_captured) const {
    const PagedCacheOptions& built = cache->table.options();
    const CallSite& site = call.site;
    require_options(options, call.mesh, site);
    if (layer < 0 || layer >= built.layers) fail(site, {"a cache of ", built.layers, " layers has no layer ", layer});
    if (!options.causal) fail(site, {"attention through a paged cache is causal"});
    if (built.window_left >= 0 && (options.window_left < 0 || options.window_left > built.window_left)) {
      fail(site, {"the cache keeps a window of ", built.window_left, " tokens, and attention's window_left is ",
                  options.window_left});
    }
    if (!is_captured && cache->table.has_run(layer)) {
      fail(site, {"layer ", layer, " has already attended to this step; call schedule before each"});
    }
    Index scheduled = 0;
    for (const PageTable::Row& row : cache->table.rows()) scheduled += row.count;
    if (tokens != scheduled)
      fail(site, {"the cache's step was scheduled with ", scheduled, " tokens, and attention was given ", tokens,
                  "; fork, remove and truncate end a step"});
    if (is_captured && std::cmp_not_equal(tokens, cache->table.rows().size())) {
      fail(site, {"a graph captures only a step of one token for each sequence"});
    }
  }

  // `part` is 0 for the keys, and 1 for the values.
  template <class X>
  Heads<X> pages(int part, Index row, Index first_token = 0) const {
    const Index head_dim = cache->keys.extent[3], length = part == 0 ? head_dim : cache->value_dim;
    const Index width = cache->table.options().max_sequences;
    const Index before = layer * (head_dim + cache->value_dim) + part * head_dim;
    return {nullptr,
            width,
            length,
            page_tokens * length,
            cache->table.addresses() + first_token / page_tokens * width + row,
            before * cache->heads * page_tokens};
  }

  template <Device D, Floating T>
  void append(const Context<D>& ctx, const TensorImpl& x, int part, Range rows, Range tokens) const {
    if (x.box.count == 0) return;
    const Index length = x.box.extent[3];
    const AppendToPages<K, T> kernel{pages<K>(part, rows.offset),
                                     x.as<const T>() + tokens.offset * cache->heads * length,
                                     tokens.extent,
                                     cache->heads,
                                     length,
                                     cache->table.last_positions() + rows.offset};
    Kernels<D>::for_each(ctx->queue(), kernel, rows.extent * tokens.extent * cache->heads);
  }

  template <Device D, Floating T>
  void attend(const Context<D>& ctx, const TensorImpl& y, const TensorImpl& q, Range rows, Index token, Index length,
              bool reads_lengths) const {
    const PageTable::Row& row = cache->table.rows()[to_size(rows.offset)];
    const bool skips = options.window_left >= 0 && !reads_lengths;
    const Index first = skips ? max(row.first - options.window_left, 0) / page_tokens * page_tokens : 0;
    AttentionSizes n = AttentionProblem{q, length, options, {}}.sizes({first, length - first}, cache->value_dim);
    n.batch = rows.extent;
    n.queries = row.count;
    n.mask.first_query = n.host_mask.first_query = row.first;
    if (reads_lengths) {
      n.mask.query_at = cache->table.last_positions() + rows.offset;
      n.mask.query_stride = 1;
    }
    const Index before = token * n.heads * n.group;
    const Attention<T, K> problem{n, q.as<const T>() + before * n.head_dim, pages<const K>(0, rows.offset, first),
                                  pages<const K>(1, rows.offset, first)};
    attention_forward(D{}, ctx->rank(), problem,
                      AttentionOutput<T>{y.as<T>() + before * n.value_dim, nullptr, nullptr, false}, ctx->site);
  }
};

template <Floating T, class Keys>
struct PagedLayer {
  std::shared_ptr<PagedStorage> storage;
  Index layer;
};

TYPESHARD_COLD inline std::shared_ptr<PagedStorage> make_paged_storage(const TensorSpec& spec,
                                                                       const PagedCacheOptions& o,
                                                                       const CallSite& site) {
  const Layout keys = checked_layout(spec, site);
  const Index value_dim = o.value_dim == dyn ? keys.extent[3] : o.value_dim;
  constexpr Index most = Index{1} << 16;
  if (min(o.layers, o.max_sequences) < 1 || value_dim < 0 || o.window_left < -1 ||
      max(max(o.layers, o.max_sequences), max(max(keys.extent[2], keys.extent[3]), value_dim)) > most ||
      o.capacity < 1 || o.capacity > (Index{1} << 32) / o.max_sequences) {
    fail(site, {"a paged cache has 1 to 65536 layers and max_sequences, sizes of heads up to 65536, a window_left of "
                "-1 or more, and a capacity from 1 to 2^32 / max_sequences"});
  }
  const Index heads = own_box(spec.mesh, keys).extent[attention_dim::heads];
  const Index page = o.layers * heads * page_tokens * (keys.extent[3] + value_dim);
  return std::make_shared<PagedStorage>(PagedStorage{keys, value_dim, heads, {spec.mesh, keys.dtype, page, o, site}});
}

}  // namespace detail

/// The keys and values of many sequences and several layers, in pages of 32 tokens that exist only while a sequence
/// holds them. `P...` are the placements of the keys, [1, tokens, kv_heads, head_dim]. It can be moved, and not copied.
/// Every rank makes the same calls, and none communicates.
template <detail::Floating T, detail::AnyMesh M, class... P>
class PagedKvCache {
 public:
  using keys_type = TensorOn<T, Shape<dyn, dyn, dyn, dyn>, M, P...>;

  /// An empty handle. Using it throws.
  PagedKvCache() = default;
  PagedKvCache(PagedKvCache&&) noexcept = default;
  PagedKvCache& operator=(PagedKvCache&&) noexcept = default;

  /// `shape` is [kv_heads, head_dim].
  PagedKvCache(const M& mesh, const Shape<dyn, dyn>& shape, const PagedCacheOptions& options = {},
               detail::SourceLocation where = {}) {
    if constexpr (!detail::Traits<keys_type>::is_refused) {
      const auto [heads, head_dim] = shape.to_array();
      storage_ = detail::make_paged_storage({device_mesh_of(mesh),
                                             detail::dtype_of<T>,
                                             {4, {1, 0, heads, head_dim}},
                                             detail::packed<detail::Traits<keys_type>>},
                                            options, {"PagedKvCache", where});
    }
  }

  /// Each returns a new sequence's number: an empty one, or one that shares all the tokens of another.
  Index add_sequence(detail::SourceLocation where = {}) { return storage(where).table.add(); }
  Index fork(Index sequence, detail::SourceLocation where = {}) {
    return storage(where).table.fork(sequence, {"fork", where});
  }

  void remove(Index sequence, detail::SourceLocation where = {}) {
    storage(where).table.remove(sequence, {"remove", where});
  }
  void truncate(Index sequence, Index tokens, detail::SourceLocation where = {}) {
    storage(where).table.truncate(sequence, tokens, {"truncate", where});
  }
  Index length(Index sequence, detail::SourceLocation where = {}) const {
    return storage(where).table.length(sequence, {"length", where});
  }

  /// Begins a step, whose tokens are these, end to end. Returns their positions.
  std::vector<Index> schedule(const std::vector<NewTokens>& batch, detail::SourceLocation where = {}) {
    detail::PageTable& table = storage(where).table;
    table.schedule(batch, {"schedule", where});
    std::vector<Index> positions;
    for (const detail::PageTable::Row& row : table.rows()) {
      for (Index i = 0; i < row.count; ++i) positions.push_back(row.first + i);
    }
    return positions;
  }

  /// What that layer's `attention` takes.
  detail::PagedLayer<T, keys_type> layer(Index number, detail::SourceLocation where = {}) {
    storage(where);
    return {storage_, number};
  }

 private:
  detail::PagedStorage& storage(detail::SourceLocation where) const {
    if (!storage_) detail::fail_as_empty({"PagedKvCache", where});
    return *storage_;
  }

  std::shared_ptr<detail::PagedStorage> storage_;
};

/// For the tokens [1, tokens, ...] of the cache's step: appends k and v, and attends from each query to its own
/// sequence. Has no gradient. No communication.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, class T, class Keys>
auto attention(const Q& q, const K& k, const V& v, const detail::PagedLayer<T, Keys>& cache,
               const AttentionOptions& options = {}, detail::SourceLocation where = {}) {
  const detail::CallSite site{"attention", where};
  const detail::DeviceMesh& mesh = described(array_of(q), site).mesh;
  if (&cache.storage->table.mesh() != &mesh) refuse_meshes(mesh, cache.storage->table.mesh(), site);
  if (const Index batch = array_of(q)->layout.extent[0]; batch != 1) {
    detail::fail(site, {"a step's tokens lie end to end, as [1, tokens, ...]; given a batch of ", batch});
  }
  return detail::call_op<detail::Infer<op::cached_attention, Q, K, V, Keys>>(
      where, detail::PagedAttentionOp<T>{cache.storage.get(), cache.layer, options}, q, k, v);
}

}  // namespace typeshard

// The mask of a batch of sequences: their order, padding and documents, with a bias, sinks and dropout.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "typeshard/attention/scores.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {

/// Where the padding of a short sequence lies.
enum class PaddingSide : std::uint8_t { right, left };

/// What an `AttentionMask` is made from. Each list is global, and may be empty.
struct MaskOptions {
  /// [batch]: the tokens of each sequence that are not padding.
  std::vector<Index> lengths{};
  PaddingSide padding_side = PaddingSide::right;
  /// [batch, tokens]: 0 for padding, and otherwise 1.
  std::vector<Index> attention_mask{};
  /// [batch, tokens]: a position that is not after the one before it begins a new document. Padding begins none.
  std::vector<Index> position_ids{};
  /// [tokens]: which token of its sequence lies at each index of q, k and v, as `balanced_order` gives it. The other
  /// lists are not permuted.
  std::vector<Index> order{};
};

namespace detail {

// The lists of a Visibility for the whole batch, in one array. Every rank has them, so they need not travel with keys.
struct MaskLists : Counted {
  MaskLists(Index sequences, Index length, bool has_order, bool has_padding, bool has_documents)
      : batch(sequences),
        tokens(length),
        keys(has_order ? tokens : 0),
        documents(keys + (has_padding ? batch * tokens : 0)),
        at(to_size(documents + (has_documents ? 2 * batch * tokens : 0))) {}

  bool has_order() const { return keys > 0; }
  bool has_padding() const { return documents > keys; }
  bool has_documents() const { return static_cast<Index>(at.size()) > documents; }

  // `batch` is dyn if any will do.
  Index batch, tokens;
  // Where these lists start, after the order.
  Index keys, documents;
  FixedArray<Index> at;
  Digest digest = 0;
  bool describes_queries = false;
};

struct MaskState {
  // Null if the tokens are in order, or only the device knows their positions.
  Ref<MaskLists> lists{};
  // The device's copy of the lists, if there are any; or the positions.
  Array on_device{};
  double dropout = 0;
  std::uint64_t seed = 0;
  bool is_empty_handle = false;

  Digest digest() const { return digest_of_arguments(lists ? lists->digest : 0, dropout, seed); }

  // For the block whose first sequence, query and key have these indices, with the lists at `memory`.
  Visibility view(const Index* memory, Index sequence, Index query, Index key) const {
    Visibility seen{.first_query = query, .first_key = key};
    if (memory == nullptr) return seen;
    if (!lists || lists->has_order()) {
      seen.query_at = memory + query;
      seen.key_at = memory + key;
    }
    if (lists && lists->has_padding()) {
      seen.key_stride = lists->tokens;
      seen.key_at = memory + lists->keys + sequence * lists->tokens + key;
    }
    if (lists && lists->has_documents()) {
      seen.document_stride = 2 * lists->tokens;
      seen.documents = memory + lists->documents + 2 * (sequence * lists->tokens + query);
    }
    return seen;
  }

  // For attention of these sizes on this mesh.
  [[gnu::noinline]] void require_fit(const DeviceMesh& mesh, Index batch, Index queries, Index keys,
                                     const CallSite& site) const {
    if (is_empty_handle) fail_as_empty(site);
    require_fraction(dropout, "a dropout probability", mesh, site);
    if (!lists) return;
    if (on_device && &usable(on_device, site).rank() != &mesh.rank()) refuse_meshes(mesh, on_device->mesh, site);
    const int rank = mesh.rank().index();
    if (lists->tokens != keys) {
      fail_on(rank, site, "typeshard: a mask has one position for each token of the whole sequence",
              join({"given ", lists->tokens, ", expected ", keys}));
    }
    if (lists->describes_queries && queries != keys) {
      fail_on(rank, site, "typeshard: a mask with position_ids or an order needs as many queries as keys",
              join({"given ", queries, " and ", keys}));
    }
    if (lists->batch != dyn && lists->batch != batch) {
      fail_on(rank, site, "typeshard: a mask describes each sequence of the whole batch",
              join({"given ", lists->batch, ", expected ", batch}));
    }
  }
};

class MaskBuilder {
 public:
  MaskBuilder(Index batch, Index tokens, const MaskOptions& options, const CallSite& site)
      : batch_(batch), tokens_(tokens), options_(options), site_(site) {
    require_size("lengths", options.lengths, batch);
    require_size("attention_mask", options.attention_mask, batch * tokens);
    require_size("position_ids", options.position_ids, batch * tokens);
    require_size("order", options.order, tokens);
    require_up_to("lengths", options.lengths, tokens);
    require_up_to("attention_mask", options.attention_mask, 1);
    if (batch == dyn) return;
    require_up_to("order", options.order, tokens - 1);
    std::vector<bool> is_listed(options.order.size());
    for (const Index token : options.order) {
      if (is_listed[to_size(token)]) {
        fail(site, {"a mask's order lists token ", token, " twice; positions that start again are its position_ids"});
      }
      is_listed[to_size(token)] = true;
    }
  }

  // Lists that would say nothing are left out, so that the kernels take their fastest path.
  MaskState build(const MeshHandle& mesh) const {
    Rank& rank = device_mesh_of(mesh).rank();
    rank.require_current(site_);
    bool has_order = false, has_padding = false, has_documents = false;
    for (Index i = 0; i < tokens_; ++i) has_order = has_order || token_at(i) != i;
    for (Index s = 0; s < batch_; ++s) {
      for (Index i = 0; i < tokens_; ++i) has_padding = has_padding || is_padding(s, i);
      has_documents = has_documents || end_of_document(s, 0) < tokens_;
    }
    MaskState state{Ref<MaskLists>(new MaskLists(batch_, tokens_, has_order, has_padding, has_documents))};
    MaskLists& lists = *state.lists;
    lists.describes_queries = has_order || !options_.position_ids.empty();
    Index* next = lists.at.begin();
    for (Index i = 0; i < lists.keys; ++i) *next++ = token_at(i);
    for (Index s = 0; s < batch_ && has_padding; ++s) {
      for (Index i = 0; i < tokens_; ++i) *next++ = is_padding(s, token_at(i)) ? padding_position : token_at(i);
    }
    for (Index s = 0; s < batch_ && has_documents; ++s) next = list_documents(s, next);

    const Index count = next - lists.at.begin();
    lists.digest = digest_of_arguments(tokens_, lists.keys, lists.documents);
    for (const Index value : lists.at) lists.digest = mix_index(lists.digest, value);
    if (count == 0) return state;
    state.on_device = allocate(rank.alone(), Layout{DType::i64, 1, 0, {count}}, site_);
    rank.queue().upload(dense_copy(count), sizeof(Index), reinterpret_cast<const std::byte*>(lists.at.begin()),
                        state.on_device->data);
    return state;
  }

 private:
  void require_size(const char* name, const std::vector<Index>& list, Index size) const {
    if (list.empty() || std::cmp_equal(list.size(), size)) return;
    fail(site_, {"a mask of ", batch_, " sequences of ", tokens_, " tokens has ", size, " elements in its ", name,
                 "; given ", static_cast<Index>(list.size())});
  }
  void require_up_to(const char* name, const std::vector<Index>& list, Index most) const {
    for (const Index value : list) {
      if (value < 0 || value > most) fail(site_, {"a mask takes 0 to ", most, " in its ", name, "; given ", value});
    }
  }

  Index token_at(Index i) const { return options_.order.empty() ? i : options_.order[to_size(i)]; }

  bool is_padding(Index sequence, Index token) const {
    const MaskOptions& o = options_;
    if (!o.attention_mask.empty() && o.attention_mask[to_size(sequence * tokens_ + token)] == 0) return true;
    return !o.lengths.empty() &&
           (o.padding_side == PaddingSide::right ? token : tokens_ - 1 - token) >= o.lengths[to_size(sequence)];
  }

  Index end_of_document(Index sequence, Index token) const {
    if (options_.position_ids.empty()) return tokens_;
    const Index* positions = options_.position_ids.data() + sequence * tokens_;
    for (Index before = -1; token < tokens_; ++token) {
      if (is_padding(sequence, token)) continue;
      if (before >= 0 && positions[token] <= positions[before]) break;
      before = token;
    }
    return token;
  }

  Index* list_documents(Index sequence, Index* out) const {
    std::vector<Interval> of_token;
    for (Index first = 0; first < tokens_; first = static_cast<Index>(of_token.size())) {
      const Index end = end_of_document(sequence, first);
      of_token.resize(to_size(end), {first, end - 1});
    }
    for (Index i = 0; i < tokens_; ++i) {
      *out++ = of_token[to_size(token_at(i))].first;
      *out++ = of_token[to_size(token_at(i))].last;
    }
    return out;
  }

  Index batch_, tokens_;
  const MaskOptions& options_;
  CallSite site_;
};

// In place of a bias, or of sinks.
struct NoTerm {};

template <class Bias, class Sinks>
class MaskWith {
 public:
  MaskWith(MaskState state, Bias bias, Sinks sinks)
      : state_(std::move(state)), bias_(std::move(bias)), sinks_(std::move(sinks)) {}

  /// Adds [batch, queries, kv_heads, group, keys] to the scores. All but the keys broadcast as they do for `+`, but a
  /// matrix is refused, since it would not be [queries, keys].
  template <AnyTensor B>
    requires std::same_as<Bias, NoTerm>
  [[nodiscard]] MaskWith<B, Sinks> with_bias(B bias) const {
    return {state_, std::move(bias), sinks_};
  }

  /// Gives each query head one more score, from [kv_heads, group], whose value is zeros.
  template <AnyTensor S>
    requires std::same_as<Sinks, NoTerm>
  [[nodiscard]] MaskWith<Bias, S> with_sinks(S sinks) const {
    return {state_, bias_, std::move(sinks)};
  }

  /// Zeroes each probability with probability p, and divides the others by 1 - p.
  [[nodiscard]] MaskWith with_dropout(double p, Key key) const {
    MaskWith copy = *this;
    copy.state_.dropout = p;
    copy.state_.seed = key.seed();
    return copy;
  }

 private:
  friend const MaskState& state_of(const MaskWith& mask) { return mask.state_; }
  friend const Bias& bias_of(const MaskWith& mask) { return mask.bias_; }
  friend const Sinks& sinks_of(const MaskWith& mask) { return mask.sinks_; }

  MaskState state_;
  Bias bias_;
  Sinks sinks_;
};

template <class M>
concept AnyMask = requires(const M& mask) { sinks_of(mask); };

}  // namespace detail

/// Which keys each query of a batch may see. The host knows it too, so a GPU skips hidden tiles without being waited
/// for. Cheap to copy. No communication.
class AttentionMask : public detail::MaskWith<detail::NoTerm, detail::NoTerm> {
 public:
  /// An empty handle. Using it throws.
  AttentionMask() : MaskWith({.is_empty_handle = true}, {}, {}) {}

  /// Of any sequences, in order and without padding.
  explicit AttentionMask(const detail::MeshHandle& /*mesh*/) : MaskWith({}, {}, {}) {}

  /// `shape` is the keys' [batch, tokens].
  template <Index Batch, Index Tokens>
  AttentionMask(const detail::MeshHandle& mesh, const Shape<Batch, Tokens>& shape, const MaskOptions& options,
                detail::SourceLocation where = {})
      : MaskWith(
            detail::MaskBuilder(extents_of(shape).at[0], extents_of(shape).at[1], options, {"AttentionMask", where})
                .build(mesh),
            {}, {}) {}

  /// From what `with_dropout` gives.
  AttentionMask(MaskWith mask) : MaskWith(std::move(mask)) {}
};

/// For any number of sequences without padding: a query sees the keys whose position is not after its own.
class CausalMask : public AttentionMask {
 public:
  /// An empty handle. Using it throws.
  CausalMask() = default;
  CausalMask(const detail::MeshHandle& mesh, const std::vector<Index>& positions, detail::SourceLocation where = {})
      : AttentionMask(MaskWith{
            detail::MaskBuilder(dyn, static_cast<Index>(positions.size()), {.order = positions}, {"CausalMask", where})
                .build(mesh),
            {},
            {}}) {}
};

}  // namespace typeshard

// Views of a mesh on which an axis cuts dimensions by another rule than the default.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/layout/split.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard {

/// The first N mod n ranks get one element more than the others: 10 over 4 is 3, 3, 2, 2.
struct Balanced {};

/// Whole blocks of this many elements, shared out as by `Balanced`. The last block may be short.
struct MultipleOf {
  Index block = 0;
};

/// One share for each rank of the axis. Rank i starts at N * (the shares before it) / (all shares), rounded down, so
/// shares that add up to N are exact sizes.
class Shares {
 public:
  template <detail::AnySize... S>
  Shares(S... shares) : shares_{static_cast<Index>(shares)...} {}
  template <class Container>
    requires std::integral<typename Container::value_type> && (!std::same_as<typename Container::value_type, char>)
  Shares(const Container& shares) : shares_(shares.begin(), shares.end()) {}

 private:
  friend const std::vector<Index>& value_of(const Shares& shares) { return shares.shares_; }

  std::vector<Index> shares_;
};

namespace detail {

template <class R>
concept AnySplit = std::same_as<R, Balanced> || std::same_as<R, MultipleOf> || std::same_as<R, Shares>;

class BlockSplit final : public SplitRule {
 public:
  explicit BlockSplit(Index block) : block_(block) {
    text = block == 1 ? "Balanced{}" : join({"MultipleOf{", block, "}"});
    digest = mix_index(1, block);
  }

  Index start(Index extent, Index parts, Index index) const override {
    const Index blocks = extent / block_ + (extent % block_ != 0 ? 1 : 0);
    return min((blocks / parts * index + min(index, blocks % parts)) * block_, extent);
  }
  Ref<SplitRule> factor(Index /*stride*/, Index /*size*/) const override {
    return Ref<SplitRule>(new BlockSplit(block_));
  }
  Ref<SplitRule> in_units_of(Index elements) const override {
    Index common = block_;
    for (Index rest = elements; rest != 0;) common = std::exchange(rest, common % rest);
    return Ref<SplitRule>(new BlockSplit(block_ / common));
  }
  Index share(Index /*index*/) const override { return 1; }

 private:
  Index block_;
};

class ShareSplit final : public SplitRule {
 public:
  explicit ShareSplit(const std::vector<Index>& shares) : before_(1) {
    constexpr std::size_t shown = 16;
    text = "Shares{";
    digest = 2;
    for (const Index each : shares) {
      if (before_.size() <= shown) append(text, {before_.size() > 1 ? ", " : "", each});
      before_.push_back(before_.back() + each);
      digest = mix_index(digest, each);
    }
    append(text, {shares.size() > shown ? ", ...}" : "}"});
  }

  Index start(Index extent, Index /*parts*/, Index index) const override {
    return static_cast<Index>(static_cast<__int128_t>(extent) * before_[to_size(index)] / before_.back());
  }
  Ref<SplitRule> factor(Index stride, Index size) const override {
    std::vector<Index> sums(to_size(size));
    for (Index i = 0; to_size(i + 1) < before_.size(); ++i) sums[to_size(i / stride % size)] += share(i);
    return Ref<SplitRule>(new ShareSplit(sums));
  }
  Ref<SplitRule> in_units_of(Index /*elements*/) const override {
    return factor(1, static_cast<Index>(before_.size()) - 1);
  }
  Index share(Index index) const override { return before_[to_size(index + 1)] - before_[to_size(index)]; }

 private:
  // The sum of the shares before each rank, and then of all.
  std::vector<Index> before_;
};

inline Ref<SplitRule> make_split(Balanced /*rule*/, const DeviceMesh& /*mesh*/, int /*axis*/,
                                 const CallSite& /*site*/) {
  return Ref<SplitRule>(new BlockSplit(1));
}

inline Ref<SplitRule> make_split(MultipleOf multiple, const DeviceMesh& mesh, int axis, const CallSite& site) {
  if (multiple.block < 1)
    require({rule::split_block, {{Label::axis, axis}, {Label::given, multiple.block}}}, mesh, site);
  return Ref<SplitRule>(new BlockSplit(multiple.block));
}

inline Ref<SplitRule> make_split(const Shares& given, const DeviceMesh& mesh, int axis, const CallSite& site) {
  const std::vector<Index>& shares = value_of(given);
  const auto count = static_cast<Index>(shares.size());
  if (const Index ranks = mesh.grid().layout.size[axis]; count != ranks) {
    require({rule::share_count, {{Label::axis, axis}, {Label::given, count}, {Label::expected, ranks}}}, mesh, site);
  }
  Index total = 0;
  for (const Index share : shares) {
    if (share < 0 || share > INT64_MAX - total) {
      require({rule::share_values, {{Label::axis, axis}, {Label::given, share}}}, mesh, site);
    }
    total += share;
  }
  if (total == 0) require({rule::share_values, {{Label::axis, axis}, {Label::given, 0}}}, mesh, site);
  return Ref<SplitRule>(new ShareSplit(shares));
}

}  // namespace detail

namespace op {

/// Mesh.
template <class A>
struct with_split {
  template <AnyMesh M>
  static constexpr InferResult infer() {
    const InferResult named = axes<A>::template infer<M>();
    if (!named.ok() || A::size == dyn) return named;
    return Status{rule::static_split, {{Label::axis, MeshTraits<M>::template index_of<A>()}}};
  }
};

}  // namespace op

/// A view of the mesh on which axis `A`, whose size is given at launch, cuts every dimension that it splits by `rule`:
/// `Balanced`, `Shares` or `MultipleOf`. All ranks pass the same rule. No communication.
template <detail::AnyAxis A, detail::AnyMesh M, detail::AnySplit Rule>
auto with_split(const M& mesh, const Rule& rule, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::with_split<A>, M>;
  if constexpr (Inferred::ok) {
    const detail::CallSite site{"with_split", where};
    const detail::DeviceMesh& ranks = device_mesh_of(mesh);
    constexpr int axis = detail::MeshTraits<M>::template index_of<A>();
    ranks.rank().require_current(site);
    return M(detail::view_with(ranks, axis, detail::make_split(rule, ranks, axis, site)));
  } else {
    detail::Reason<Inferred>::raise();
    return mesh;
  }
}

}  // namespace typeshard

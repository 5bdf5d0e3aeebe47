// Where a mesh view's axes cut a dimension, if not into the default pieces of ceil(N / n).
#pragma once

#include <string>

#include "typeshard/core/hash.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/core/ref.hpp"

namespace typeshard::detail {

// One axis's rule. Its methods are virtual so that only a program that calls with_split compiles them.
struct SplitRule : Erased {
  // Where piece number `index` of `parts` starts. Ascends from 0 to `extent`, which `index == parts` gives.
  virtual Index start(Index extent, Index parts, Index index) const = 0;
  // The rule for a factor of the axis, on which coordinate i of the axis becomes i / stride % size.
  virtual Ref<SplitRule> factor(Index stride, Index size) const = 0;
  // The same rule for a dimension that counts runs of `elements`, such as heads or quantisation blocks.
  virtual Ref<SplitRule> in_units_of(Index elements) const = 0;
  // What piece number `index` is meant to hold, relative to the others.
  virtual Index share(Index index) const = 0;

  // As the user wrote it.
  std::string text;
  Digest digest = 0;
  // Set on a view that the library made for a dimension of quantisation blocks: the rule for their elements.
  Ref<SplitRule> in_elements;
};

// The rules of a mesh's axes; an empty handle stands for the default.
class SplitRules final : public Erased {
 public:
  using List = Ref<SplitRule>[max_axes];

  // An empty handle if every axis has the default.
  static Ref<SplitRules> of(const List& rules) {
    Ref<SplitRules> splits;
    for (int a = 0; a < max_axes; ++a) {
      if (!rules[a]) continue;
      if (!splits) splits = Ref<SplitRules>(new SplitRules);
      splits->rules_[a] = rules[a];
      splits->digest_ = mix(mix_index(splits->digest_, a), rules[a]->digest);
    }
    return splits;
  }

  SplitRule* at(int axis) const { return rules_[axis].get(); }
  Digest digest() const { return digest_; }

  // These rules with the default on the axes whose bits are set. The result lives as long as this object does.
  const SplitRules* without(unsigned axes) const {
    List kept;
    for (int a = 0; a < max_axes; ++a) kept[a] = (axes >> a & 1U) == 0 ? rules_[a] : Ref<SplitRule>();
    Ref<SplitRules> fewer = of(kept);
    if (!fewer) return nullptr;
    const SplitRules* known = this;
    for (; known->digest_ != fewer->digest_; known = known->next_.get()) {
      if (!known->next_) return (known->next_ = std::move(fewer)).get();
    }
    return known;
  }

 private:
  List rules_;
  Digest digest_ = 0;
  mutable Ref<SplitRules> next_;
};

// For whatever holds a layout and may outlive its mesh.
constexpr Ref<Erased> keep_alive(const SplitRules* splits) {
  return splits != nullptr ? Ref<Erased>::share(*const_cast<SplitRules*>(splits)) : Ref<Erased>();
}

}  // namespace typeshard::detail

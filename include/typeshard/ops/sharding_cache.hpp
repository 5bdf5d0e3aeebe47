// Remembers what placement rules have answered, so that a repeated operation only compares its operands' layouts.
#pragma once

#include <cstdint>

#include "typeshard/runtime/array.hpp"
#include "typeshard/sharding/rules.hpp"

namespace typeshard::detail {

// The operands of its `Pattern`, if it has one, are the operation's first ones, in order.
struct PlacementRule {
  Aligned (*ask)(const void* op, const rules::OperandLayout* operands, int result);
  // Whether the answer depends on nothing but the layouts, and so may be cached.
  bool is_static;
};

class ShardingCache : public Erased {
 public:
  struct Entry : Counted {
    decltype(PlacementRule::ask) ask = nullptr;
    const DeviceMesh* mesh = nullptr;
    // Which result it is, and the operands' static 1s or their absence.
    Digest variant = 0;
    Layout given[max_operands];

    Layout result;
    Box box;
    // The operands that do not fit as they are.
    Mask sliced = 0;
    Layout fitted[max_operands];
  };

  // Throws what the rule refuses. The reference lasts until the next call.
  static const Entry& find(const PlacementRule& rule, const void* op, const rules::OperandLayout* operands, int count,
                           int result, const DeviceMesh& mesh, const CallSite& site) {
    Ref<Erased>& kept = mesh.rank().sharding_cache();
    if (!kept) kept = Ref<Erased>(new ShardingCache);
    auto variant = static_cast<Digest>(result);
    auto key = reinterpret_cast<std::uintptr_t>(rule.ask);
    for (int k = 0; k < count; ++k) {
      const Layout* x = operands[k].layout;
      variant = variant << 8U | (x != nullptr ? operands[k].units : 255U);
      if (x == nullptr) continue;
      key = (key * 1021 + to_size(x->extent[max(x->dims - 1, 0)])) * 31 + to_size(x->extent[0]) * 7 +
            to_size(x->extent[1]) + static_cast<Digest>(x->placement[0].kind) + 4 * static_cast<Digest>(x->dtype);
    }
    Ref<Entry>& slot = static_cast<ShardingCache&>(*kept).slots_[rule.is_static ? mix(variant, key) % slots : slots];
    bool is_known = rule.is_static && slot && slot->ask == rule.ask && slot->variant == variant && slot->mesh == &mesh;
    for (int k = 0; is_known && k < count; ++k) {
      is_known = operands[k].layout == nullptr || slot->given[k] == *operands[k].layout;
    }
    if (!is_known) ask(slot, rule, op, operands, count, result, variant, mesh, site);
    return *slot;
  }

 private:
  TYPESHARD_COLD static void ask(Ref<Entry>& slot, const PlacementRule& rule, const void* op,
                                 const rules::OperandLayout* operands, int count, int result, Digest variant,
                                 const DeviceMesh& mesh, const CallSite& site) {
    const Aligned aligned = rule.ask(op, operands, result);
    if (!aligned.outcome.ok()) refuse_operands(aligned, mesh, site);
    if (!slot) slot = Ref<Entry>(new Entry);
    Entry& entry = *slot;
    entry.ask = rule.ask;
    entry.mesh = &mesh;
    entry.variant = variant;
    entry.result = mesh.rank().as_held(aligned.outcome.layout);
    entry.box = own_box(mesh, entry.result);
    entry.sliced = 0;
    for (int k = 0; k < count; ++k) {
      if (operands[k].layout == nullptr) continue;
      entry.given[k] = *operands[k].layout;
      if (k >= aligned.pattern.count) continue;
      entry.fitted[k] = mesh.rank().as_held(fitted_layout(aligned.pattern, aligned.agreed, k));
      if (entry.fitted[k] != entry.given[k]) entry.sliced |= bit(k);
    }
  }

  [[noreturn]] TYPESHARD_COLD static void refuse_operands(const Aligned& aligned, const DeviceMesh& mesh,
                                                          const CallSite& site) {
    std::string facts = describe_facts(aligned.outcome.status, mesh.names());
    for (int k = 0; k < aligned.pattern.count; ++k) {
      append(facts, {k == 0 ? "\n  of " : " and ", describe(*aligned.pattern.operand[k].layout, mesh.names())});
    }
    fail_on(mesh.rank().index(), site, aligned.outcome.status.rule.text, facts);
  }

  // A fixed number, so that run-time sizes cannot make it grow without bound. One more serves the other rules.
  static constexpr std::size_t slots = 256;
  Ref<Entry> slots_[slots + 1];
};

}  // namespace typeshard::detail

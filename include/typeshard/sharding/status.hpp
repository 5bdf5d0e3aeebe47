// The answer of a rule, and the two ways to report a refusal: a compile error and an exception's text.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "typeshard/core/error.hpp"
#include "typeshard/layout/describe.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard::detail {

struct Rule {
  int id = 0;
  const char* text = "";
};

// What a number in a refusal means. Each label is also a template in `fact`, which is how a compiler comes to print it.
enum class Label : std::uint8_t {
  none,
  axis,
  other_axis,
  placement,
  other_placement,
  element,
  other_element,
  dimension,
  dimensions,
  extent,
  other_extent,
  global,
  local,
  given,
  expected,
  start,
};

struct Fact {
  Label label = Label::none;
  Index value = 0;
};

inline constexpr int max_facts = 4;

struct Status {
  Rule rule;
  Fact facts[max_facts];

  constexpr Status() = default;
  TYPESHARD_COLD constexpr Status(const Rule& broken, std::initializer_list<Fact> evidence = {}) : rule(broken) {
    int i = 0;
    for (const Fact& fact : evidence) facts[i++] = fact;
  }
  constexpr bool ok() const { return rule.id == 0; }
};

// What a placement rule returns. The layout means nothing after a refusal.
struct InferResult {
  Status status;
  Layout layout;

  constexpr InferResult(const Layout& result) : layout(result) {}
  TYPESHARD_COLD constexpr InferResult(const Status& refusal) : status(refusal) {}
  constexpr bool ok() const { return status.rule.id == 0; }
};

constexpr Layout as_type(Layout layout, DType type) {
  layout.dtype = type;
  return layout;
}

constexpr Layout partial_on(const Layout& layout, Mask axes, Reduction op) {
  Layout terms = replicated_on(layout, axes);
  for (int a = 0; a < terms.axes; ++a) {
    if (has(axes, a)) terms.placement[a] = partial(op);
  }
  return terms;
}

constexpr Layout summed_on(const Layout& layout, Mask axes) { return partial_on(layout, axes, Reduction::sum); }

constexpr Fact element_fact(DType type, Label label = Label::element) { return {label, static_cast<Index>(type)}; }

TYPESHARD_COLD constexpr Status refuse_placement(const Rule& rule, const Layout& layout, int axis) {
  return {rule, {{Label::axis, axis}, {Label::placement, encode_placement(layout, axis)}}};
}

TYPESHARD_COLD constexpr Status refuse_placements(const Rule& rule, const Layout& a, const Layout& b, int axis) {
  return {rule,
          {{Label::axis, axis},
           {Label::placement, encode_placement(a, axis)},
           {Label::other_placement, encode_placement(b, axis)}}};
}

TYPESHARD_COLD constexpr Status refuse_two_axes(const Rule& rule, const Layout& a, int axis, const Layout& b,
                                                int other) {
  return {rule,
          {{Label::axis, axis},
           {Label::placement, encode_placement(a, axis)},
           {Label::other_axis, other},
           {Label::other_placement, encode_placement(b, other)}}};
}

// axis tp, dimension 1, global 8, local 4, given 8
TYPESHARD_COLD inline std::string describe_facts(const Status& status, const AxisNames& names) {
  constexpr const char* labels[] = {
      "",           "axis",   "other axis",   "placement", "other placement", "element", "other element", "dimension",
      "dimensions", "extent", "other extent", "global",    "local",           "given",   "expected",      "start"};
  std::string out;
  for (const auto& [label, value] : status.facts) {
    if (label == Label::none) break;
    append(out, {out.empty() ? "" : ", ", labels[static_cast<int>(label)], " "});
    if (label <= Label::other_axis) {
      append(out, {names.at[value]});
    } else if (label <= Label::other_placement) {
      append(out, {describe_placement(value)});
    } else if (label <= Label::other_element) {
      append(out, {name_of(static_cast<DType>(value))});
    } else {
      append(out, {value});
    }
  }
  return out;
}

}  // namespace typeshard::detail

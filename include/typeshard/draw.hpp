// sharding.hpp, and with it drawings of layouts and redistributions, for a terminal or as SVG.
#pragma once

#include <concepts>
#include <initializer_list>
#include <string>

#include "typeshard/sharding.hpp"

#include "typeshard/debug/svg.hpp"
#include "typeshard/debug/tables.hpp"
#include "typeshard/debug/text.hpp"

namespace typeshard {
namespace detail::draw {

// A tensor, a layout or a plan.
struct Subject {
  Subject(const TensorLayout& layout) : from(value_of(layout).layout), names(value_of(layout).names) {}
  Subject(const Plan& plan) : from(source_of(plan)), to(target_of(plan)), names(names_of(plan)), is_plan(true) {}
  template <MeshTensor X>
  Subject(const X& x, SourceLocation where = {}) : Subject(layout_of(x, where)) {
    const TensorImpl* shard = array_of(x)->shard;
    is_sharded = shard != nullptr;
    if (is_sharded) from = shard->layout;
  }

  Layout from;
  Layout to;
  AxisNames names;
  bool is_plan = false;
  // By FSDP.
  bool is_sharded = false;
};

// Three plans, one for each of its tensors.
template <class P>
concept AnyProductPlan = requires(const P& plan) {
  { plan.left() } -> std::same_as<Plan>;
};

struct Titled {
  std::string title;
  Subject subject;
};

inline Picture picture_of(std::initializer_list<Titled> subjects, const CallSite& site) {
  Picture picture;
  bool follows_plan = false;
  for (const auto& [title, subject] : subjects) {
    require_drawable(subject.from, subject.names, site);
    if (subject.is_plan) {
      add_redistribution(picture, title, subject.from, subject.to, subject.names);
    } else {
      add_layout(picture, title, subject.from, subject.names);
      picture.tables.back().starts_line = follows_plan;
      if (subject.is_sharded) picture.explain("A parameter under fully_shard is drawn as it lies between its uses.");
    }
    follows_plan = subject.is_plan;
  }
  return picture;
}

}  // namespace detail::draw

/// Lines of text that show which rank holds what of a tensor or a `TensorLayout`; for a `Plan`, before and after, and
/// what each rank receives from whom. No communication.
inline std::string draw_text(const detail::draw::Subject& subject, detail::SourceLocation where = {}) {
  return as_text(detail::draw::picture_of({{"", subject}}, {"draw_text", where}));
}

/// The same as an SVG document.
inline std::string draw_svg(const detail::draw::Subject& subject, detail::SourceLocation where = {}) {
  return detail::draw::Svg::of(detail::draw::picture_of({{"", subject}}, {"draw_svg", where}));
}

/// Several in one drawing, each with a title: `{{"x", x}, {"w", w}}`.
inline std::string draw_text(std::initializer_list<detail::draw::Titled> subjects, detail::SourceLocation where = {}) {
  return as_text(picture_of(subjects, {"draw_text", where}));
}
inline std::string draw_svg(std::initializer_list<detail::draw::Titled> subjects, detail::SourceLocation where = {}) {
  return detail::draw::Svg::of(picture_of(subjects, {"draw_svg", where}));
}

/// A `ProductPlan`, as the redistributions of its operands and of its result.
template <detail::draw::AnyProductPlan P>
std::string draw_text(const P& plan, detail::SourceLocation where = {}) {
  return draw_text(
      {{describe_splits(plan) + "; left", plan.left()}, {"right", plan.right()}, {"result", plan.result()}}, where);
}
template <detail::draw::AnyProductPlan P>
std::string draw_svg(const P& plan, detail::SourceLocation where = {}) {
  return draw_svg({{describe_splits(plan) + "; left", plan.left()}, {"right", plan.right()}, {"result", plan.result()}},
                  where);
}

}  // namespace typeshard

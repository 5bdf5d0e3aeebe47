// Draws random programs from the table, each step with what the table predicts for it.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "property/operations.hpp"
#include "property/table.hpp"

namespace property {

// A refused step leaves the value as it was, and the program goes on.
using Program = std::vector<Step>;

class Generator {
 public:
  Generator(const Table& table, Index stream) : table_(table), stream_(stream) {
    for (Index ranks = 0; ranks == 0 || ranks > 12; ranks = ranks_of(grid_)) {
      grid_ = Layout{DType::f64, 0, int(1 + stream % 3)};
      for (int a = 0; a < grid_.axes; ++a) grid_.size[a] = one_of({1, 2, 2, 2, 3, 3, 4, 5});
    }
  }

  const Layout& grid() const { return grid_; }

  Program program() {
    Program steps;
    value_.reset();
    for (const Index count = 2 + below(5); length_of(steps) < count;) {
      Step step;
      if (!draw(step)) continue;
      if (step.expected.is_legal) value_ = step.expected.layout;
      steps.push_back(std::move(step));
    }
    return steps;
  }

 private:
  static constexpr Index most_elements = 250;

  Index below(Index limit) { return reference::scrambled(stream_, drawn_++, limit); }
  bool percent(Index chance) { return below(100) < chance; }
  Index one_of(const Indices& choices) { return item(choices, below(length_of(choices))); }
  Index any_extent() { return percent(3) ? 0 : one_of({1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7}); }
  Reduction any_kind() { return Reduction(one_of({0, 0, 0, 0, 1, 2})); }

  static bool is_small(const Layout& layout) { return reference::count_of(shape_of(layout)) <= most_elements; }

  void place_anyhow(Layout& layout) {
    const Reduction kind = any_kind();
    for (int a = 0; a < layout.axes; ++a) {
      layout.placement[a] = percent(18) ? detail::partial(kind) : Placement{};
      if (layout.dims > 0 && percent(55)) layout.placement[a] = detail::shard(int(below(layout.dims)), int(below(3)));
    }
    renumber(layout);
  }

  // False if the step cannot take the current value, or is too large.
  bool draw(Step& step) {
    const auto& [family, texts] = families[below(std::ssize(families))];
    step.family = percent(12) ? Family::redistribute : (percent(20) ? Family::binary : family);
    // Only casts are compiled for the other element types.
    if (value_ && value_->dtype != DType::f64 && value_->dtype != DType::i32) step.family = Family::cast;
    for (const auto& [candidate, variants] : families) {
      if (candidate != step.family) continue;
      step.variant = int(below(percent(50) ? length_of(variants) : std::min<Index>(length_of(variants), 4)));
      step.name = item(variants, step.variant);
    }
    if (step.family < Family::reshape) return draw_from_row(step, table_.at(step.name));
    if (!value_) return false;
    step.carried = 0;
    step.operands.push_back({*value_, {}, 0, {}});
    step.expected.layout = *value_;
    if (step.family == Family::reshape) return draw_reshape(step);
    place_anyhow(step.expected.layout);
    step.expected.may_communicate = true;
    return true;
  }

  bool draw_reshape(Step& step) {
    const Layout& from = *value_;
    Indices shape = shape_of(from);
    for (Index edits = 1 + below(2); edits > 0; --edits) {
      const Index d = below(length_of(shape) + 1);
      if (d + 1 < length_of(shape) && percent(50)) {
        item(shape, d + 1) *= item(shape, d);
        shape.erase(shape.begin() + d);
        continue;
      }
      Index factor = d < length_of(shape) ? one_of({2, 2, 3, 4}) : 1;
      while (factor > 1 && item(shape, d) % factor != 0) --factor;
      if (factor > 1 && !percent(5)) item(shape, d) /= factor;
      shape.insert(shape.begin() + d, factor);
    }
    if (length_of(shape) > detail::max_dims) return false;

    const Dense before{shape_of(from), {}};
    const Dense after{shape, {}};
    Layout& to = step.expected.layout = with_shape(from, from.dtype, extents_of(shape));
    // Extents of 0 and 1 leave a choice of placements, so there the library's own is checked as a stated one.
    step.infers = before.count(0, from.dims) > 0 && percent(70);
    for (Placement& p : to.placement) {
      if (!p.is_shard()) continue;
      step.infers = step.infers && from.extent[p.dim] > 1;
      int e = to.dims - 1;
      while (e > 0 && after.count(0, e) > before.count(0, p.dim)) --e;
      p.dim = e;
    }
    renumber(to);
    if (step.infers) {
      for (int a = 0; a < to.axes; ++a) {
        const Placement& p = from.placement[a];
        if (p.is_shard() && after.count(0, to.placement[a].dim) != before.count(0, p.dim))
          step.expected.is_legal = false;
      }
    } else if (const detail::InferResult inferred = rules::reshape(from, extents_of(shape));
               inferred.ok() && percent(60)) {
      to = inferred.layout;
    } else if (percent(30)) {
      place_anyhow(to);
    }
    step.expected.is_defined = before.count(0, from.dims) == after.count(0, to.dims);
    step.expected.is_legal = step.expected.is_legal && step.expected.is_defined && may_reshape(from, to);
    return true;
  }

  static bool is_group(char letter) { return letter == '*' || (letter >= 'A' && letter <= 'Z'); }

  Labels labels_of(const std::string& letters) {
    Labels labels;
    for (const char letter : letters) {
      const Index count = is_group(letter) ? counts_.emplace(letter, one_of({0, 1, 1, 2})).first->second : 1;
      for (Index i = count - 1; i >= 0; --i) labels.emplace_back(letter, i);
    }
    return labels;
  }

  // Deals the current value's dimensions out to its letters.
  bool carry(Operand& operand, const std::string& letters) {
    std::string groups;
    for (const char letter : letters) {
      if (is_group(letter)) counts_[groups.append(1, letter).back()] = 0;
    }
    Index spare = value_->dims - length_of(letters) + length_of(groups);
    if (spare < 0 || (spare > 0 && groups.empty())) return false;
    while (spare-- > 0) ++counts_[item(groups, below(length_of(groups)))];
    operand = {*value_, labels_of(letters), 0, {}};
    for (int d = 0; d < value_->dims; ++d) {
      if (value_->extent[d] == 1 && percent(60)) operand.units |= detail::bit(d);
      if (item(operand.labels, d).first != '*' || !detail::has(operand.units, d)) {
        extents_[item(operand.labels, d)] = value_->extent[d];
      }
    }
    return true;
  }

  // Mostly like an operand that is already placed, since independent placements would seldom fit together.
  void place_like(Operand& operand, const Operand& model) {
    Layout& layout = operand.layout;
    const Reduction kind = partial_axes(model.layout) != 0 && percent(90) ? reduction_of(model.layout) : any_kind();
    for (int a = 0; a < layout.axes; ++a) {
      const Placement& p = model.layout.placement[a];
      if (p.is_shard()) {
        const auto found = std::find(operand.labels.begin(), operand.labels.end(), item(model.labels, p.dim));
        const int dim = int(found - operand.labels.begin());
        if (dim < layout.dims && !detail::has(operand.units, dim) && percent(75))
          layout.placement[a] = detail::shard(dim, p.order);
        if (percent(4)) layout.placement[a] = detail::partial(kind);
      } else if (percent(p.is_partial() ? 35 : 10)) {
        layout.placement[a] = detail::partial(kind);
      } else if (p.is_replicate() && layout.dims > 0 && percent(40)) {
        layout.placement[a] = detail::shard(int(below(layout.dims)), 3 + a);
      }
    }
    renumber(layout);
  }

  bool invent(Operand& operand, const std::string& letters, DType type, const Operand* model) {
    counts_.erase('*');
    operand.labels = labels_of(letters);
    if (length_of(operand.labels) > detail::max_dims) return false;
    Indices shape;
    for (const Label& label : operand.labels) {
      Index extent = extents_.emplace(label, label.first == '2' ? 2 : any_extent()).first->second;
      if (percent(label.first == '*' ? 20 : 2)) extent = percent(85) ? 1 : extent + 1;
      if (extent == 1 && percent(85)) operand.units |= detail::bit(int(shape.size()));
      shape.push_back(extent);
    }
    operand.layout = with_shape(grid_, type, extents_of(shape));
    if (!is_small(operand.layout)) return false;
    if (model != nullptr && percent(85)) {
      place_like(operand, *model);
    } else {
      place_anyhow(operand.layout);
    }
    operand.whole =
        is_floating(type) ? reference::sample(shape, below(1000)) : reference::integers(shape, below(1000), -4, 5);
    return true;
  }

  bool draw_operands(Step& step, const Row& row) {
    counts_.clear();
    extents_.clear();
    step.operands.resize(row.operands.size());
    DType type = DType(one_of({1, 1, 1, 4}));
    if (step.family == Family::cast) type = DType(one_of({0, 1, 4, 5}));
    const Operand* model = nullptr;
    if (value_) {
      type = value_->dtype;
      step.carried = below(length_of(step.operands));
      // Ids and integer divisors need values that the step before cannot promise.
      const bool is_divisor = step.name == "a / b" && step.carried == 1 && !is_floating(type);
      if (is_divisor || row.is_integer(std::size_t(step.carried))) return false;
      if (!carry(item(step.operands, step.carried), item(row.letters, step.carried))) return false;
      model = &item(step.operands, step.carried);
    }
    for (std::size_t k = 0; k < step.operands.size(); ++k) {
      if (Index(k) == step.carried) continue;
      DType own = row.is_integer(k) ? DType::i32 : type;
      if (model != nullptr && percent(2)) own = own == DType::f64 ? DType::i32 : DType::f64;
      if (!invent(step.operands[k], row.letters[k], own, model)) return false;
      if (model == nullptr || percent(50)) model = &step.operands[k];
    }
    return !counts_.contains('K') || counts_['K'] > 0;
  }

  // Keeps ids in range and integer divisors from 0, and passes some operands as scalars.
  bool draw_values(Step& step) {
    const Layout& x = step.operands[0].layout;
    Dense& last = step.operands.back().whole;
    if (step.family == Family::embedding || step.family == Family::cross_entropy) {
      const Index limit = x.extent[step.family == Family::embedding ? 0 : x.dims - 1];
      if (limit == 0) return false;
      for (double& id : last.values)
        id = step.family == Family::cross_entropy && percent(20) ? -100 : double(below(limit));
    }
    if (step.family != Family::binary) return true;
    if (step.name == "a / b") std::replace(last.values.begin(), last.values.end(), 0, 3);
    for (const Index k : {0, 1}) {
      const Layout& layout = item(step.operands, k).layout;
      const bool is_plain = layout == with_shape(grid_, item(step.operands, 1 - k).layout.dtype, {});
      if (k != step.carried && is_plain && percent(70)) step.scalar = k;
    }
    return true;
  }

  bool draw_from_row(Step& step, const Row& row) {
    if (!draw_operands(step, row) || !draw_values(step)) return false;
    const Layout& x = step.operands[0].layout;
    counts_['*'] = 0;
    for (const Operand& operand : step.operands) {
      for (const auto& [letter, place] : operand.labels)
        counts_['*'] = std::max(counts_['*'], letter == '*' ? place + 1 : 0);
    }
    const Labels result = labels_of(row.letters.back());
    if (length_of(result) > detail::max_dims) return false;

    step.dim = int(counts_['A']);
    step.other_dim = int(counts_['A'] + 1 + counts_['B']);
    step.inputs = int(counts_['K']);
    step.fraction = double(below(5)) / 4;
    const Index extent = step.dim < x.dims ? x.extent[step.dim] : 0;
    step.start = step.name == "slice<Dim>" ? below(extent + 1) : 0;
    step.length = percent(5) ? extent - step.start + 1 : below(extent - step.start + 1);
    const Index added = step.family == Family::concat ? extent + step.operands[1].layout.extent[step.dim] : step.length;

    DType type = step.operands[step.family == Family::where ? 1 : 0].layout.dtype;
    if (step.family == Family::binary && step.variant >= int(Binary::less)) type = DType::i32;
    if (step.family == Family::argmax || (step.family == Family::top_k && percent(50))) type = DType::i64;
    while (step.family == Family::cast && type == x.dtype) type = DType(one_of({0, 1, 1, 1, 4, 4, 5}));
    std::map<Label, Index> new_extents;
    if (step.family >= Family::argmax) new_extents = {{{'n', 0}, added}, {{'k', 0}, added}};
    step.expected = Oracle(row, step.operands).predict(result, type, new_extents);

    const bool is_ranged = step.family == Family::slice || step.family == Family::top_k;
    const bool is_empty = step.family == Family::reduce_all ? reference::count_of(shape_of(x)) == 0 : extent == 0;
    const bool needs_element = mentions(step.name, "max") || mentions(step.name, "min");
    if ((is_ranged && step.start + step.length > extent) ||
        (is_empty && needs_element && step.family != Family::softmax)) {
      step.expected.is_defined = step.expected.is_legal = false;
    }
    return is_small(step.expected.layout);
  }

  const Table& table_;
  Index stream_;
  Index drawn_ = 0;
  Layout grid_;
  std::optional<Layout> value_;
  // Of the step being drawn: how many dimensions each letter stands for, and their extents.
  std::map<char, Index> counts_;
  std::map<Label, Index> extents_;
};

}  // namespace property

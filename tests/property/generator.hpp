// Draws random programs from the table, each step with what the table predicts for it.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "property/entries.hpp"

namespace property {

// A refused step leaves the value as it was, and the program goes on.
using Program = std::vector<Step>;

class Generator : Random {
 public:
  Generator(const Table& table, Index stream) : Random(stream), table_(table) {
    for (const Entry& entry : entries()) weighted_.insert(weighted_.end(), std::size_t(entry.options.weight), &entry);
    grid_.dtype = DType::f64;
    grid_.axes = int(1 + stream % 3);
    for (Index ranks = 0; ranks == 0 || ranks > 12; ranks = ranks_of(grid_)) {
      for (int a = 0; a < grid_.axes; ++a) grid_.size[a] = one_of({1, 2, 2, 2, 3, 3, 4, 5});
    }
    if (stream % 5 < 2) draw_rules();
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

  // The layouts only carry the rules' names to the oracle and to the ranks, and outlive the generator.
  void draw_rules() {
    static std::vector<typeshard::TensorLayout> kept;
    oracle::Rules drawn;
    for (int a = 0; a < grid_.axes; ++a)
      drawn.push_back(percent(80) ? some_rule(grid_.size[a], below(5)) : oracle::Rule{});
    const auto keep = [&](const auto& mesh) {
      if (mesh.rank() == 0) kept.emplace_back(device_mesh_of(with_rules(mesh, drawn)).grid());
    };
    Sizes sizes(grid_.size, grid_.size + grid_.axes);
    sizes.resize(3, 1);
    drawn.resize(3);
    typeshard::launch<typeshard::Mesh<typeshard::Cpu, dp, cp, tp>>(sizes, keep);
    grid_.splits = value_of(kept.back()).layout.splits;
  }

  Index any_extent() { return percent(3) ? 0 : one_of({1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7}); }
  Reduction any_kind() { return Reduction(one_of({0, 0, 0, 0, 1, 2})); }

  // Blocks of 32 would leave too little for the other dimensions.
  static bool is_small(const Layout& layout) {
    const Indices shape = shape_of(layout);
    const bool has_blocks = !shape.empty() && shape.back() == fixed_extent(block);
    return reference::count_of(shape) <= most_elements * (has_blocks ? 4 : 1);
  }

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
    step.entry = item(weighted_, below(length_of(weighted_)));
    step.stream = below(1000);
    if (value_ && !takes(step.entry->options.types, value_->dtype)) return false;
    if (has_row(*step.entry)) return draw_from_row(step, table_.at(step.name()));
    if (!value_) return false;
    step.carried = 0;
    step.operands.push_back({*value_, {}, 0, {}});
    step.expected.layout = *value_;
    if (step.name() == "reshape") return draw_reshape(step);
    place_anyhow(step.expected.layout);
    step.expected.may_communicate = true;
    return true;
  }

  // What is not compiled for double and int32_t must refuse them, which a few steps are enough to show.
  bool takes(const std::vector<DType>& types, DType type) {
    if (std::find(types.begin(), types.end(), type) != types.end()) return true;
    return (type == DType::f64 || type == DType::i32) && (types.empty() || percent(10));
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
      const Index fixed = fixed_extent(label.first);
      Index extent = extents_.emplace(label, fixed < 0 ? any_extent() : fixed).first->second;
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
    const Options& options = step.entry->options;
    DType type = percent(75) ? DType::f64 : DType::i32;
    if (!options.types.empty()) type = item(options.types, below(length_of(options.types)));
    const Operand* model = nullptr;
    if (value_) {
      type = value_->dtype;
      step.carried = below(length_of(step.operands));
      // Ids and tables need values that the step before cannot promise.
      if (!detail::has(options.carries, int(step.carried)) || row.own_type(std::size_t(step.carried))) return false;
      if (!carry(item(step.operands, step.carried), item(row.letters, step.carried))) return false;
      model = &item(step.operands, step.carried);
    }
    for (std::size_t k = 0; k < step.operands.size(); ++k) {
      if (Index(k) == step.carried) continue;
      DType own = row.own_type(k).value_or(type);
      // Only the library makes operands of one exact type, so no rule has to check those.
      const bool may_be_wrong = model != nullptr && (row.is_integer(k) || !row.own_type(k));
      if (may_be_wrong && percent(2)) own = own == DType::f64 ? DType::i32 : DType::f64;
      if (!invent(step.operands[k], row.letters[k], own, model)) return false;
      if (model == nullptr || percent(50)) model = &step.operands[k];
    }
    return !counts_.contains('K') || counts_['K'] > 0;
  }

  bool draw_from_row(Step& step, const Row& row) {
    if (!draw_operands(step, row)) return false;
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
    step.flag = percent(50);
    step.counts_from_last = percent(50);
    Draft draft{step, *this, step.operands[0].layout.dtype};
    if (const auto sample = step.entry->options.sample; sample != nullptr && !sample(draft)) return false;

    const std::map<Label, Index> new_extents{{{'n', 0}, draft.new_extent}, {{'k', 0}, draft.new_extent}};
    step.expected = Oracle(row, step.operands).predict(result, draft.type, new_extents);
    if (!draft.is_defined) step.expected.is_defined = step.expected.is_legal = false;
    return is_small(step.expected.layout);
  }

  const Table& table_;
  // Each entry, as many times as its weight.
  std::vector<const Entry*> weighted_;
  Layout grid_;
  std::optional<Layout> value_;
  // Of the step being drawn: how many dimensions each letter stands for, and their extents.
  std::map<char, Index> counts_;
  std::map<Label, Index> extents_;
};

}  // namespace property

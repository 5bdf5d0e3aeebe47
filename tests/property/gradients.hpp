// Differentiates random programs on ranks, and compares each operand's gradient with differences of the reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "property/trial.hpp"
#include "support/gradients.hpp"

namespace property {

// The legal steps of a program, with their operands moved off kinks and ties.
inline Program smoothed(const Program& program) {
  Program legal;
  Index stream = 0;
  for (const Step& step : program) {
    if (!step.expected.is_legal) continue;
    for (Operand& operand : legal.emplace_back(step).operands) {
      if (!is_floating(operand.layout.dtype) || operand.whole.values.empty()) continue;
      operand.whole = operand.whole + smooth(operand.whole.shape, ++stream) * reference::scalar(0.1);
    }
  }
  return legal;
}

// Every result of doubles enters the loss, so that most have several readers. Its weights have one more dimension,
// whose splits make the gradient arrive as Partial.
inline bool is_scored(const Step& step) {
  return step.expected.layout.dtype == DType::f64 && step.expected.layout.dims < detail::max_dims;
}
inline Dense weights_for(const Step& step) { return smooth(reference::joined({3}, shape_of(step.expected.layout)), 5); }

inline double reference_loss(const Program& program) {
  Dense value;
  double loss = 0;
  for (const Step& step : program) {
    std::vector<Dense> operands;
    operands.reserve(step.operands.size());
    for (const Operand& operand : step.operands)
      operands.push_back(length_of(operands) == step.carried ? value : operand.whole);
    // Rounding has no useful slope.
    const bool rounds = step.family == Family::cast && is_floating(step.expected.layout.dtype) &&
                        is_floating(step.operands[0].layout.dtype);
    value = rounds ? operands[0] : by_reference(step, operands);
    for (const double element : value.values) {
      if (!(std::abs(element) < 1e4)) return reference::not_a_number;
    }
    if (is_scored(step)) loss += sum(flatten(value * weights_for(step)), 0)[0];
  }
  return loss;
}

inline Array moved(const Array& x, const Layout& layout) {
  Step step;
  step.family = Family::redistribute;
  step.operands.resize(1);
  step.expected.layout = layout;
  return by_library(step, {x});
}

inline Array score(const Step& step, const Array& result, Index stream) {
  Layout layout = replicated_on(result->layout, partial_axes(result->layout));
  const Dense weights = weights_for(step);
  Layout split = with_shape(result->mesh.grid().layout, DType::f64, extents_of(weights.shape));
  for (int a = 0; a < layout.axes; ++a) {
    const Index choice = reference::scrambled(stream, a, 3);
    if (layout.placement[a].is_replicate() && choice > 0) split_innermost(split, a, 0);
    if (layout.placement[a].is_replicate() && choice == 2 && layout.dims > 0) {
      split = replicated_on(split, detail::bit(a));
      split_innermost(layout, a, 0);
    }
  }
  const Array terms = compute::binary<Device, double, Binary::multiply>(
      {moved(result, layout)}, {array_from(result->mesh, split, weights)}, site);
  return compute::reduce<Device, double, Reduce::sum>(terms, detail::all_dims, site);
}

struct Leaf {
  std::size_t step, operand;
  Array array;
  Values gradient{};
};

// Collective. Empty if the loss depends on no operand.
inline std::vector<Leaf> library_gradients(const Program& program, const detail::DeviceMesh& mesh, Index stream) {
  namespace autograd = detail::autograd;
  autograd::engine_for<Device, float>(mesh.rank());
  std::vector<Leaf> leaves;
  Array value;
  Array loss;
  for (std::size_t s = 0; s < program.size(); ++s) {
    const Step& step = program[s];
    Arrays operands;
    for (const Operand& operand : step.operands) {
      const Index k = length_of(operands);
      operands.push_back(k == step.carried ? value : array_from(mesh, operand.layout, operand.whole));
      // Some stay untracked, so that rules are also asked for part of their gradients.
      const bool is_left_out = k == step.scalar || reference::scrambled(stream, Index(s) * 4 + k, 6) == 0;
      if (k == step.carried || is_left_out || operand.layout.dtype != DType::f64) continue;
      autograd::track<Device, double>(operands.back(), site);
      leaves.push_back({s, std::size_t(k), operands.back()});
    }
    value = by_library(step, operands);
    if (!is_scored(step)) continue;
    const Array term = score(step, value, stream + Index(s));
    loss = loss ? compute::binary<Device, double, Binary::add>({loss}, {term}, site) : term;
  }
  if (!loss || !loss->origin) return {};
  detail::run_backward<Device, double>(loss, nullptr, site);
  for (Leaf& leaf : leaves) {
    const Array gradient = autograd::gradient_of(leaf.array, site);
    CHECK(gradient->layout == leaf.array->layout);
    const Array whole = moved(gradient, with_placements(gradient->layout, {}));
    leaf.gradient = decoded(DType::f64, whole->data, std::size_t(whole->box.count));
    leaf.array = {};
  }
  return leaves;
}

class GradientTrial {
 public:
  // How many operands of each operation were compared.
  std::map<std::string, Index> compared;
  std::vector<std::string> faults;

  void run(const Batch& batch) {
    std::vector<Program> programs;
    for (const Program& drawn : batch.programs) {
      Program program = smoothed(drawn);
      if (std::isfinite(reference_loss(program))) programs.push_back(std::move(program));
    }
    std::vector<std::vector<std::vector<Leaf>>> found(std::size_t(ranks_of(batch.grid)));
    on_grid(batch.grid, [&](const detail::MeshHandle& mesh) {
      auto& own = item(found, mesh.rank());
      for (const Program& program : programs)
        own.push_back(library_gradients(program, device_mesh_of(mesh), length_of(own)));
    });
    for (std::size_t p = 0; p < programs.size(); ++p) {
      for (std::size_t i = 0; i < found[0][p].size(); ++i) {
        const Leaf& leaf = found[0][p][i];
        check(programs[p], leaf);
        for (const auto& other : found) {
          if (other[p][i].gradient != leaf.gradient && std::isfinite(dot({{}, leaf.gradient}, {{}, leaf.gradient})))
            fault("replicas differ", programs[p], leaf);
        }
      }
    }
  }

 private:
  // Along one random direction.
  void check(Program program, const Leaf& leaf) {
    Dense& operand = program[leaf.step].operands[leaf.operand].whole;
    const Dense middle = operand;
    const Dense direction = smooth(middle.shape, 3);
    const auto loss_at = [&](double distance) {
      operand = middle + direction * reference::scalar(distance);
      return reference_loss(program);
    };
    constexpr double step = 1e-6;
    const double above = (loss_at(step) - loss_at(0)) / step;
    const double below = (loss_at(0) - loss_at(-step)) / step;
    const double tolerance = 1e-4 * (1 + std::abs(above));
    // On a kink, or at the edge of a function's domain.
    if (!(std::abs(above - below) < tolerance)) return;
    const double got = dot({middle.shape, leaf.gradient}, direction);
    // The chain rule meets 0 times infinity where sqrt follows relu, as it does on one device.
    if (!std::isfinite(got) && has_step(program, "sqrt")) return;
    ++compared[program[leaf.step].name];
    for (std::size_t s = leaf.step + 1; s < program.size(); ++s) ++compared[program[s].name];
    if (!(std::abs(got - (above + below) / 2) <= tolerance)) {
      fault(std::to_string(got) + " for " + std::to_string(above), program, leaf);
    }
  }

  static bool has_step(const Program& program, const std::string& name) {
    return std::any_of(program.begin(), program.end(), [&](const Step& step) { return step.name == name; });
  }

  void fault(const std::string& kind, const Program& program, const Leaf& leaf) {
    std::string& text =
        faults.emplace_back(detail::join({kind, ", operand ", Index(leaf.operand), " of step ", Index(leaf.step)}));
    for (const Step& step : program) {
      detail::append(text, {"\n  ", step.name, ", dim ", step.dim});
      for (const Operand& operand : step.operands) text += ", " + describe(operand.layout, {{"a", "b", "c"}});
    }
  }
};

}  // namespace property

// Differentiates random programs on ranks, and compares each operand's gradient with differences of the reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "property/trial.hpp"

namespace property {

inline bool has_gradient(const Step& step, Index k) {
  return is_floating(item(step.operands, k).layout.dtype) && !detail::has(step.entry->options.constants, int(k));
}

// The legal steps of a program, with their operands moved off kinks and ties. It ends where a gradient could not pass.
inline Program smoothed(const Program& program) {
  Program legal;
  Index stream = 0;
  for (const Step& step : program) {
    if (!step.expected.is_legal) continue;
    if (step.carried >= 0 && detail::has(step.entry->options.constants, int(step.carried))) break;
    legal.push_back(step);
    for (Index k = 0; k < length_of(step.operands); ++k) {
      Operand& operand = item(legal.back().operands, k);
      if (!has_gradient(step, k) || operand.whole.values.empty()) continue;
      const Dense noise = smooth(operand.whole.shape, ++stream) * reference::scalar(0.1);
      operand.whole = converted_to(operand.layout.dtype, operand.whole + noise);
    }
  }
  return legal;
}

// Every floating result enters the loss, so that most have several readers. Its weights have one more dimension,
// whose splits make the gradient arrive as Partial.
inline bool is_scored(const Step& step) {
  return is_floating(step.expected.layout.dtype) && step.expected.layout.dims < detail::max_dims;
}
inline Dense weights_for(const Step& step) { return smooth(reference::joined({3}, shape_of(step.expected.layout)), 5); }

// The first call fixes what each step's rounding adds, so that nearby operands see a straight-through estimator.
inline double reference_loss(Program& program) {
  Dense value;
  double loss = 0;
  for (Step& step : program) {
    const Denses operands = wholes_of(step, value);
    if (const Reference unrounded = step.entry->options.unrounded) {
      value = unrounded(step, operands);
      if (step.rounding.values.empty()) step.rounding = step.entry->reference(step, operands) - value;
      value = value + step.rounding;
    } else {
      value = step.entry->reference(step, operands);
    }
    for (const double element : value.values) {
      if (!(std::abs(element) < 1e4)) return reference::not_a_number;
    }
    if (is_scored(step)) loss += sum(flatten(value * weights_for(step)), 0)[0];
  }
  return loss;
}

// In double, whatever its floating type.
inline Array moved(const Array& x, const Layout& layout) {
  const bool is_float = x->layout.dtype == DType::f32;
  return redistribute_as<Device, double>(
      is_float ? detail::run_on_arrays<Device, double, float>(op::cast<double>{}, site, x) : x, layout);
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
  const Array terms = detail::run_on_arrays<Device, double, double, double>(op::multiply{}, site, moved(result, layout),
                                                                            array_from(result->mesh, split, weights));
  return detail::run_on_arrays<Device, double, double>(op::sum<>{}, site, terms);
}

struct Leaf {
  std::size_t step, operand;
  Array array;
  Values gradient{};
};

// Collective. Empty if the loss depends on no operand.
inline std::vector<Leaf> library_gradients(const Program& program, const detail::DeviceMesh& mesh, Index stream) {
  namespace autograd = detail::autograd;
  std::vector<Leaf> leaves;
  Array value;
  Array loss;
  for (std::size_t s = 0; s < program.size(); ++s) {
    const Step& step = program[s];
    const Arrays operands = operands_of(step, value, mesh);
    for (Index k = 0; k < length_of(operands); ++k) {
      // Some stay untracked, so that rules are also asked for part of their gradients.
      const bool is_left_out = k == step.scalar || reference::scrambled(stream, Index(s) * 8 + k, 6) == 0;
      if (k == step.carried || is_left_out || !has_gradient(step, k)) continue;
      const Array& leaf = item(operands, k);
      (leaf->layout.dtype == DType::f32 ? autograd::track<Device, float> : autograd::track<Device, double>)(leaf, site);
      leaves.push_back({s, std::size_t(k), leaf});
    }
    value = by_library(step, operands);
    if (!is_scored(step)) continue;
    const Array term = score(step, value, stream + Index(s));
    loss = loss ? detail::run_on_arrays<Device, double, double, double>(op::add{}, site, loss, term) : term;
  }
  if (!loss || !loss->origin) return {};
  detail::run_backward<Device, double>(loss, nullptr, site);
  for (Leaf& leaf : leaves) {
    const Array gradient = autograd::gradient_of(leaf.array, site);
    CHECK(gradient->layout == leaf.array->layout);
    leaf.gradient = downloaded(moved(gradient, with_placements(gradient->layout, {})));
    leaf.array = {};
  }
  return leaves;
}

class GradientTrial {
 public:
  // How many operands of each operation were compared.
  std::map<std::string, Index> compared;
  std::vector<std::string> faults;
  void (*prepare)(const detail::MeshHandle& mesh) = [](const detail::MeshHandle& /*mesh*/) {};

  void run(const Programs& batch) {
    std::vector<Program> programs;
    for (const Program& drawn : batch.programs) {
      Program program = smoothed(drawn);
      if (std::isfinite(reference_loss(program))) programs.push_back(std::move(program));
    }
    std::vector<std::vector<std::vector<Leaf>>> found(std::size_t(ranks_of(batch.grid)));
    on_grid(batch.grid, [&](const detail::MeshHandle& mesh) {
      prepare(mesh);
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
    // The chain rule may meet 0 times infinity, as it does on one device.
    const auto is_steep = [](const Step& taken) { return taken.entry->options.has_infinite_slope; };
    if (!std::isfinite(got) && std::any_of(program.begin(), program.end(), is_steep)) return;
    ++compared[program[leaf.step].name()];
    for (std::size_t s = leaf.step + 1; s < program.size(); ++s) ++compared[program[s].name()];
    if (!(std::abs(got - (above + below) / 2) <= tolerance)) {
      fault(std::to_string(got) + " for " + std::to_string(above), program, leaf);
    }
  }

  void fault(const std::string& kind, const Program& program, const Leaf& leaf) {
    std::string& text =
        faults.emplace_back(detail::join({kind, ", operand ", Index(leaf.operand), " of step ", Index(leaf.step)}));
    for (const Step& step : program) {
      detail::append(text, {"\n  ", step.name(), ", dim ", step.dim});
      for (const Operand& operand : step.operands) text += ", " + describe(operand.layout, {{"a", "b", "c"}});
    }
  }
};

}  // namespace property

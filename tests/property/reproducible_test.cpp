// In reproducible mode, a random program gives the bits that it gives on one rank: every value, and every gradient.
#include <doctest/doctest.h>

#include <map>
#include <string>
#include <vector>

#include "property/gradients.hpp"
#include "support/reproducible.hpp"

namespace {

using namespace property;

#ifdef __OPTIMIZE__
constexpr Index meshes = 90;
#else
constexpr Index meshes = 12;
#endif
constexpr Index programs_each = 60;

// A floating Partial<Sum> has no terms in this mode.
Layout without_terms(const Layout& x) { return replicated_on(x, detail::rounded_sum_axes(x)); }

Layout on_one_rank(Layout x) {
  for (int a = 0; a < x.axes; ++a) x.size[a] = 1;
  x.splits = nullptr;
  return with_placements(x, {});
}

Programs changed(Programs batch, Layout (*change)(const Layout&)) {
  batch.grid = change(batch.grid);
  for (Program& program : batch.programs) {
    for (Step& step : program) {
      step.expected.layout = change(step.expected.layout);
      for (Operand& operand : step.operands) operand.layout = change(operand.layout);
    }
  }
  return batch;
}

// The whole result of each step, and then the gradients.
std::vector<Values> outcome_of(const Program& program, const detail::DeviceMesh& mesh, Index stream) {
  std::vector<Values> outcome;
  Array value;
  for (const Step& step : program) {
    // Such as a division of integers by zero, which only some ranks see.
    if (!is_floating(step.expected.layout.dtype) && step.name() == "a / b") return outcome;
    value = by_library(step, operands_of(step, value, mesh));
    const bool is_real = value->layout.dtype == DType::f64 || value->layout.dtype == DType::f32;
    if (is_real) outcome.push_back(downloaded(moved(value, with_placements(value->layout, {}))));
  }
  for (Leaf& leaf : library_gradients(program, mesh, stream)) outcome.push_back(std::move(leaf.gradient));
  return outcome;
}

std::string text_of(const Program& program) {
  std::string text;
  for (const Step& step : program) {
    detail::append(text, {"\n  ", step.name(), ", dim ", step.dim});
    for (const Operand& operand : step.operands) text += ", " + describe(operand.layout, {{"a", "b", "c"}});
  }
  return text;
}

// By rank and program.
auto outcomes_of(const Programs& batch, bool is_reproducible) {
  std::vector<std::vector<std::vector<Values>>> found(std::size_t(ranks_of(batch.grid)));
  on_grid(batch.grid, [&](const detail::MeshHandle& mesh) {
    if (is_reproducible) make_reproducible(mesh);
    auto& own = item(found, mesh.rank());
    for (const Program& program : batch.programs) {
      try {
        own.push_back(outcome_of(program, device_mesh_of(mesh), length_of(own)));
      } catch (const typeshard::Error& error) {
        throw typeshard::Error(error.what() + text_of(program));
      }
    }
  });
  return found;
}

struct Comparison {
  std::map<std::string, Index> steps;
  std::vector<std::string> differing;

  Comparison(Index batches, bool is_reproducible) {
    const Table table = parse_table(read_page());
    for (Index stream = 0; stream < batches; ++stream) {
      Programs batch = draw_batch(table, stream, programs_each);
      for (Program& program : batch.programs) program = smoothed(program);
      const auto expected =
          outcomes_of(changed(batch, [](const Layout& x) { return on_one_rank(x); }), is_reproducible)[0];
      for (const auto& found : outcomes_of(is_reproducible ? changed(batch, without_terms) : batch, is_reproducible)) {
        for (std::size_t p = 0; p < expected.size(); ++p) {
          if (!std::ranges::equal(found[p], expected[p], same_bits)) differing.push_back(text_of(batch.programs[p]));
        }
      }
      for (const Program& program : batch.programs) {
        for (const Step& step : program) ++steps[step.name()];
      }
    }
  }
};

TEST_CASE("in reproducible mode, a random program and its gradients have the bits that they have on one rank") {
  Comparison comparison(meshes, true);
  if (!comparison.differing.empty())
    FAIL_CHECK(comparison.differing.size(), " differ, as does", comparison.differing[0]);
  for (const Entry& entry : entries()) CHECK_MESSAGE(comparison.steps[entry.name] >= meshes / 15, entry.name);
}

TEST_CASE("by default, many do not") { CHECK(Comparison(3, false).differing.size() > programs_each); }

TEST_CASE("in reproducible mode, the gradients of a random program equal differences of the reference") {
  const Table table = parse_table(read_page());
  GradientTrial trial;
  trial.prepare = make_reproducible;
  for (Index stream = 0; stream < meshes / 3; ++stream)
    trial.run(changed(draw_batch(table, stream, programs_each), without_terms));
  if (!trial.faults.empty()) FAIL_CHECK(trial.faults[0]);
  CHECK(trial.compared["a + b"] > 0);
}

}  // namespace

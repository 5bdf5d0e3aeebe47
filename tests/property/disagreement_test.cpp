// One rank departs from a random program at one step. The ranks get an error, or the result is as it was.
#include <doctest/doctest.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "property/trial.hpp"

namespace {

using namespace property;

#ifdef __OPTIMIZE__
constexpr Index meshes = 60;
#else
constexpr Index meshes = 12;
#endif
constexpr Index programs_each = 40;

struct Planted {
  std::string kind;
  std::size_t at = 0;
  Step step;
};

// The same kind of step, with the same layouts, that computes something else.
std::optional<Planted> plant(const Program& program, Index stream) {
  const auto below = [stream](Index salt, Index limit) { return reference::scrambled(stream, salt, limit); };
  Planted planted{"", std::size_t(below(0, length_of(program))), {}};
  Step& step = planted.step = program[planted.at];
  const Index k = below(1, length_of(step.operands));
  Operand& operand = item(step.operands, k);
  const std::map<std::string, std::string> twins{
      {"a + b", "a - b"}, {"a - b", "a + b"}, {"silu", "gelu"}, {"gelu", "silu"}};
  if (step.name() == "dropout" || step.name() == "cross_entropy" || mentions(step.name(), "attention")) {
    step.fraction = step.fraction / 2 + 0.125;
    planted.kind = "an option";
  } else if (step.name() == "softmax<Dim>" && operand.layout.dims > 1 && shard_axes(operand.layout) == 0) {
    step.dim = step.dim == 0 ? 1 : 0;
    planted.kind = "a dimension";
  } else if (twins.contains(step.name()) && below(2, 2) == 0) {
    step.entry = &entry_named(twins.at(step.name()));
    planted.kind = "the operation";
  } else if (step.scalar >= 0) {
    item(step.operands, step.scalar).whole.values[0] += 7;
    planted.kind = "a scalar";
  } else if (k != step.carried && detail::has_replicas(operand.layout) && is_floating(operand.layout.dtype) &&
             !operand.whole.values.empty()) {
    item(operand.whole.values, below(3, length_of(operand.whole.values))) += 1;
    planted.kind = "replicated data";
  } else {
    return std::nullopt;
  }
  return planted;
}

Array take(const Step& step, const Array& value, const detail::DeviceMesh& mesh) {
  return by_library(step, operands_of(step, value, mesh));
}

struct Run {
  // Of each rank's piece of the last value.
  std::vector<detail::Digest> pieces;
  std::string error;
};

Run run(const Layout& grid, const Program& program, const Planted* planted, Index victim) {
  Run seen{std::vector<detail::Digest>(std::size_t(ranks_of(grid))), {}};
  const auto body = [&](const detail::MeshHandle& handle) {
    const detail::DeviceMesh& mesh = device_mesh_of(handle);
    Array value;
    for (std::size_t s = 0; s < program.size(); ++s) {
      const bool departs = planted != nullptr && planted->at == s && mesh.index() == victim;
      // What it makes on the side must not count.
      if (mesh.index() == victim && !program[s].expected.may_communicate) take(program[s], value, mesh);
      value = take(departs ? planted->step : program[s], value, mesh);
    }
    // As an optimizer's step or a save does.
    verify_lineage(mesh, value->lineage, site);
    item(seen.pieces, mesh.index()) = digest_of(*value);
  };
  seen.error = error_of([&] { on_grid(grid, body); });
  return seen;
}

TEST_CASE("a disagreement that is planted on one rank is caught, or changes no bit of the result") {
  const Table table = parse_table(read_page());
  std::map<std::string, Index> caught;
  Index stream = 0;
  for (Index m = 0; m < meshes; ++m) {
    auto batch = draw_batch(table, m, programs_each);
    for (Program& program : batch.programs) {
      std::erase_if(program, [](const Step& step) { return !step.expected.is_legal; });
      const Index victim = reference::scrambled(++stream, 9, ranks_of(batch.grid));
      if (program.empty() || ranks_of(batch.grid) == 1) continue;
      const Run honest = run(batch.grid, program, nullptr, victim);
      // Such as a division of integers by zero.
      if (honest.error != "(no error)" && !mentions(honest.error, "disagree")) continue;
      REQUIRE_MESSAGE(honest.error == "(no error)", "a false alarm in program ", stream);
      const std::optional<Planted> planted = plant(program, stream);
      if (!planted) continue;
      const Run seen = run(batch.grid, program, &*planted, victim);
      if (mentions(seen.error, "first differed in")) ++caught[planted->kind];
      if (seen.error != "(no error)") continue;
      CHECK_MESSAGE(seen.pieces == honest.pieces, planted->kind, " of ", planted->step.name(), " in program ", stream);
    }
  }
  for (const char* kind : {"an option", "the operation", "a scalar", "replicated data"}) {
    CHECK_MESSAGE(caught[kind] >= meshes / 12, kind);
  }
}

}  // namespace

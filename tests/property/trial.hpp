// Runs random programs on ranks, and compares what each rank ends up with to the table and to the reference.
#pragma once

#include <cmath>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "property/generator.hpp"

namespace property {

using Library = Array (*)(const Step&, const Arrays&);

// What one rank saw of one step.
struct Observation {
  bool is_accepted = false;
  Layout layout;
  Values piece;
  Index collectives = 0;
  Index bytes_received = 0;
  std::string error;
};

inline bool is_as_predicted(const Step& step, const Observation& seen) {
  return seen.is_accepted ? step.expected.is_legal && seen.layout == step.expected.layout : !step.expected.is_legal;
}

inline Values downloaded(const Array& x) {
  std::vector<std::byte> bytes(std::size_t(x->bytes()));
  x->rank().queue().download(x->data, bytes.data(), x->bytes());
  return decoded(x->layout.dtype, bytes.data(), std::size_t(x->box.count));
}

// `value` is the result of the step before.
inline Arrays operands_of(const Step& step, const Array& value, const detail::DeviceMesh& mesh) {
  Arrays operands;
  for (const Operand& operand : step.operands) {
    operands.push_back(length_of(operands) == step.carried ? value : array_from(mesh, operand.layout, operand.whole));
  }
  return operands;
}

inline Denses wholes_of(const Step& step, const Dense& value) {
  Denses wholes;
  for (const Operand& operand : step.operands)
    wholes.push_back(length_of(wholes) == step.carried ? value : operand.whole);
  return wholes;
}

// Stops at a step that departs from the table, since the later ones were drawn for another value.
inline std::vector<Observation> observe(const Program& program, Library library, const detail::DeviceMesh& mesh) {
  std::vector<Observation> record;
  Array value;
  for (const Step& step : program) {
    const Arrays operands = operands_of(step, value, mesh);
    Observation& seen = record.emplace_back();
    const Traffic before = mesh.rank().traffic();
    seen.error = error_of([&] {
      value = library(step, operands);
      seen.is_accepted = true;
    });
    seen.collectives = mesh.rank().traffic().collectives - before.collectives;
    seen.bytes_received = mesh.rank().traffic().bytes_received - before.bytes_received;
    if (seen.is_accepted) seen.layout = value->layout;
    // Each rank has its own copy of the rules.
    if (seen.is_accepted && seen.layout.splits == mesh.grid().layout.splits)
      seen.layout.splits = step.operands[0].layout.splits;
    if (seen.is_accepted && mesh.rank().queue().holds_data()) seen.piece = downloaded(value);
    if (!is_as_predicted(step, seen)) break;
  }
  return record;
}

// The programs of one mesh.
struct Programs {
  Layout grid;
  std::vector<Program> programs;
};

inline Programs draw_batch(const Table& table, Index stream, Index programs) {
  Generator generator(table, stream);
  Programs batch{generator.grid(), {}};
  while (length_of(batch.programs) < programs) batch.programs.push_back(generator.program());
  return batch;
}

template <class Body>
void on_grid(const Layout& grid, const Body& on_view) {
  const auto body = [&](const auto& mesh) { on_view(with_rules(mesh, rules_of(grid))); };
  const Sizes sizes(grid.size, grid.size + grid.axes);
  if (sizes.size() == 1) on_mesh<Line>(sizes, body);
  if (sizes.size() == 2) on_mesh<Plane>(sizes, body);
  if (sizes.size() == 3) on_mesh<Cube>(sizes, body);
}

// By program and step.
using Record = std::vector<std::vector<Observation>>;

inline Record observe(const Programs& batch, Library library, const detail::MeshHandle& mesh) {
  Record record;
  for (const Program& program : batch.programs) record.push_back(observe(program, library, device_mesh_of(mesh)));
  return record;
}

#ifndef TYPESHARD_TEST_CUDA
inline Array by_dry_run(const Step& step, const Arrays& in) { return step.entry->call.dry({step, in}); }

inline Record observe_dry(const Programs& batch, Library library, Index rank) {
  using typeshard::Dry;
  using typeshard::Mesh;
  Record record;
  const auto body = [&](const auto& mesh) { record = observe(batch, library, with_rules(mesh, rules_of(batch.grid))); };
  const Sizes sizes(batch.grid.size, batch.grid.size + batch.grid.axes);
  if (sizes.size() == 1) typeshard::dry_run<Mesh<Dry, tp>>(sizes, rank, body);
  if (sizes.size() == 2) typeshard::dry_run<Mesh<Dry, dp, tp>>(sizes, rank, body);
  if (sizes.size() == 3) typeshard::dry_run<Mesh<Dry, dp, cp, tp>>(sizes, rank, body);
  return record;
}
#endif

// A tensor put together from its ranks' pieces.
struct Assembled {
  Dense whole;
  // The largest finite magnitude among its terms, which bounds their rounding.
  double largest = 0;
};

class Trial {
 public:
  // How often each kind of fault, or of step, occurred; and each fault's first occurrence.
  std::map<std::string, Index> counts;
  std::map<std::string, std::string> faults;

  // `dry`, if not empty, is what a dry run of the batch saw as rank `dry_rank`.
  void run(const Programs& batch, Library library, const Record& dry = {}, Index dry_rank = 0) {
    std::vector<Record> records(std::size_t(ranks_of(batch.grid)));
    on_grid(batch.grid,
            [&](const detail::MeshHandle& mesh) { item(records, mesh.rank()) = observe(batch, library, mesh); });

    for (std::size_t p = 0; p < batch.programs.size(); ++p, ++counts["programs"]) {
      value_ = {};
      for (std::size_t s = 0; s < records[0].at(p).size(); ++s) {
        step_ = &batch.programs[p][s];
        seen_.clear();
        for (const auto& record : records) {
          if (s < record[p].size()) seen_.push_back(&record[p][s]);
        }
        if (seen_.size() < records.size()) {
          fault("ranks disagree");
          break;
        }
        check_step();
        if (!dry.empty() && s < dry[p].size()) check_dry_run(dry[p][s], *item(seen_, dry_rank));
      }
    }
  }

 private:
  void fault(const std::string& kind) {
    if (faults.contains(kind)) return;
    const detail::AxisNames axes{{"a", "b", "c"}};
    std::string& text = faults[kind] = detail::join(
        {kind, " in program ", counts["programs"], ": ", step_->name(), ", dim ", step_->dim, ", on a mesh of"});
    for (int a = 0; a < step_->expected.layout.axes; ++a) detail::append(text, {" ", step_->expected.layout.size[a]});
    for (const Operand& operand : step_->operands) text += "\n  of " + describe(operand.layout, axes);
    if (step_->expected.is_legal) text += "\n  should give " + describe(step_->expected.layout, axes);
    text += "\n  gives " + (seen_[0]->is_accepted ? describe(seen_[0]->layout, axes) : seen_[0]->error);
  }

  void check_step() {
    const Prediction& expected = step_->expected;
    const Observation& first = *seen_[0];
    count_step();
    for (const Observation* seen : seen_) {
      if (seen->is_accepted != first.is_accepted || seen->layout != first.layout) return fault("ranks disagree");
      if (seen->collectives > 0 && !expected.may_communicate) fault("hidden traffic");
    }
    if (!first.is_accepted) {
      if (first.error == wrong_type) return fault(wrong_type);
      if (expected.is_legal) fault("refuses what is legal");
      return;
    }
    if (!expected.is_legal) fault("accepts what is illegal");
    if (expected.is_legal && first.layout != expected.layout) fault("wrong layout");
    // Values are checked whatever the table says, so that a mistake in both the table and the library still shows.
    Assembled result = assemble(first.layout);
    if (expected.is_defined && !matches_reference(result)) fault("wrong value");
    value_ = std::move(result);
  }

  void count_step() {
    const bool is_accepted = seen_[0]->is_accepted;
    ++counts[is_accepted ? "accepted" : "refused"];
    ++counts[(is_accepted ? "accepted " : "refused ") + step_->name()];
    if (!is_accepted) {
      counts["refused for its placements"] += step_->expected.is_defined ? 1 : 0;
      return;
    }
    const Layout& x = step_->operands[0].layout;
    counts["traffic in " + step_->name()] += seen_[0]->collectives > 0 ? 1 : 0;
    const char* kinds[] = {"Partial<Sum>", "Partial<Max>", "Partial<Min>"};
    if (partial_axes(x) != 0) ++counts[kinds[int(reduction_of(x))]];
    for (int a = 0; a < x.axes; ++a) counts["nested against mesh order"] += depth_of(x, a) > 0 ? 1 : 0;
    counts["an empty piece"] += seen_.back()->piece.empty() && !seen_[0]->piece.empty() ? 1 : 0;
    counts["an empty first piece"] += seen_[0]->piece.empty() && !seen_.back()->piece.empty() ? 1 : 0;
    counts["an empty tensor"] += whole_box(seen_[0]->layout).count == 0 ? 1 : 0;
    counts["a scalar"] += step_->scalar >= 0 ? 1 : 0;
  }

  void check_dry_run(const Observation& dry, const Observation& real) {
    if (dry.is_accepted != real.is_accepted || dry.layout != real.layout) fault("a dry run gives another result");
    const bool has_same_bytes =
        dry.bytes_received == real.bytes_received || step_->entry->options.traffic_depends_on_data;
    if (dry.collectives != real.collectives || !has_same_bytes) fault("a dry run has other traffic");
    counts["traffic in a dry run"] += dry.bytes_received > 0 ? 1 : 0;
  }

  Assembled assemble(const Layout& layout) {
    const Reduction kind = reduction_of(layout);
    Assembled result{reference::generate(shape_of(layout), [](const Indices&) { return 0; })};
    std::map<std::pair<Index, Index>, const Values*> originals;
    for (Index rank = 0; rank < length_of(seen_); ++rank) {
      const Values& piece = item(seen_, rank)->piece;
      const Index term = number_among(layout, rank, Placement::Kind::partial);
      const auto [original, is_first] =
          originals.emplace(std::pair(term, number_among(layout, rank, Placement::Kind::shard)), &piece);
      const Values positions = positions_on(layout, rank).values;
      if (piece.size() != positions.size() || piece.size() != original->second->size()) {
        fault("wrong value");
      } else if (!is_first && !piece.empty()) {
        if (std::memcmp(piece.data(), original->second->data(), piece.size() * sizeof(double)) != 0)
          fault("replicas differ");
      } else {
        for (std::size_t i = 0; i < piece.size(); ++i) {
          double& total = item(result.whole.values, Index(positions[i]));
          if (term > 0 && kind == Reduction::sum) {
            total += piece[i];
          } else if (term == 0 || std::isnan(piece[i]) ||
                     (kind == Reduction::max ? piece[i] > total : piece[i] < total)) {
            total = piece[i];
          }
          // The identity of an integer maximum is no measure of anything.
          if (std::isfinite(piece[i]) && kind == Reduction::sum)
            result.largest = std::max(result.largest, std::abs(piece[i]));
        }
      }
    }
    return result;
  }

  // Each step is compared from the values that it was really given, so that rounding cannot tip a later comparison.
  bool matches_reference(const Assembled& result) {
    bool has_terms = false;
    for (const Operand& operand : step_->operands) {
      has_terms = has_terms || (partial_axes(operand.layout) != 0 && reduction_of(operand.layout) == Reduction::sum);
    }
    const Dense expected = step_->entry->reference(*step_, wholes_of(*step_, value_.whole));
    if (expected.shape != result.whole.shape) return false;
    const DType type = seen_[0]->layout.dtype;
    const double tolerance =
        step_->entry->options.tolerance * (1 + result.largest + (step_->carried < 0 ? 0 : value_.largest));
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      const double want = expected.values[i];
      const double got = result.whole.values[i];
      if (got == want || (std::isnan(got) && std::isnan(want))) continue;
      if (is_integral(type) && size_of(type) <= 4 && std::fmod(got - want, double(Index{1} << 8 * size_of(type))) == 0)
        continue;
      // Terms of opposite signs that are each made infinite add up to NaN.
      if (has_terms && std::isinf(want) && std::isnan(got)) continue;
      if (!is_floating(type) || !(std::abs(got - want) <= tolerance)) return false;
    }
    return true;
  }

  const Step* step_ = nullptr;
  std::vector<const Observation*> seen_;
  Assembled value_;
};

}  // namespace property

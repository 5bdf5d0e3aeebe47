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
  std::string error;
};

inline bool is_as_predicted(const Step& step, const Observation& seen) {
  return seen.is_accepted ? step.expected.is_legal && seen.layout == step.expected.layout : !step.expected.is_legal;
}

// Stops at a step that departs from the table, since the later ones were drawn for another value.
inline std::vector<Observation> observe(const Program& program, Library library, const detail::DeviceMesh& mesh) {
  std::vector<Observation> record;
  Array value;
  for (const Step& step : program) {
    Arrays operands;
    for (const Operand& operand : step.operands) {
      operands.push_back(length_of(operands) == step.carried ? value : array_from(mesh, operand.layout, operand.whole));
    }
    Observation& seen = record.emplace_back();
    const Index before = mesh.rank().traffic().collectives;
    seen.error = error_of([&] {
      value = library(step, operands);
      seen.is_accepted = true;
    });
    seen.collectives = mesh.rank().traffic().collectives - before;
    if (seen.is_accepted) {
      std::vector<std::byte> bytes(std::size_t(value->bytes()));
      mesh.rank().queue().download(value->data, bytes.data(), value->bytes());
      seen.layout = value->layout;
      seen.piece = decoded(seen.layout.dtype, bytes.data(), std::size_t(value->box.count));
    }
    if (!is_as_predicted(step, seen)) break;
  }
  return record;
}

// The programs of one mesh.
struct Batch {
  Layout grid;
  std::vector<Program> programs;
};

inline Batch draw_batch(const Table& table, Index stream, Index programs) {
  Generator generator(table, stream);
  Batch batch{generator.grid(), {}};
  while (length_of(batch.programs) < programs) batch.programs.push_back(generator.program());
  return batch;
}

template <class Body>
void on_grid(const Layout& grid, const Body& body) {
  const Sizes sizes(grid.size, grid.size + grid.axes);
  if (sizes.size() == 1) on_mesh<Line>(sizes, body);
  if (sizes.size() == 2) on_mesh<Plane>(sizes, body);
  if (sizes.size() == 3) on_mesh<Cube>(sizes, body);
}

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

  void run(const Batch& batch, Library library) {
    std::vector<std::vector<std::vector<Observation>>> records(std::size_t(ranks_of(batch.grid)));
    const auto body = [&](const detail::MeshHandle& mesh) {
      for (const Program& program : batch.programs) {
        item(records, mesh.rank()).push_back(observe(program, library, device_mesh_of(mesh)));
      }
    };
    on_grid(batch.grid, body);

    for (std::size_t p = 0; p < batch.programs.size(); ++p, ++counts["programs"]) {
      value_ = {};
      for (std::size_t s = 0; s < records[0].at(p).size(); ++s) {
        step_ = &batch.programs[p][s];
        seen_.clear();
        for (const auto& record : records) seen_.push_back(&record[p].at(s));
        check_step();
      }
    }
  }

 private:
  void fault(const std::string& kind) {
    if (faults.contains(kind)) return;
    const detail::AxisNames axes{{"a", "b", "c"}};
    std::string& text = faults[kind] = detail::join(
        {kind, " in program ", counts["programs"], ": ", step_->name, ", dim ", step_->dim, ", on a mesh of"});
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
      if (expected.is_legal) fault("refuses what is legal");
      return;
    }
    if (!expected.is_legal) fault("accepts what is illegal");
    if (expected.is_legal && first.layout != expected.layout) fault("wrong layout");
    if (expected.is_legal) check_with_unknown_sizes();
    // Values are checked whatever the table says, so that a mistake in both the table and the library still shows.
    Assembled result = assemble(first.layout);
    if (expected.is_defined && !matches_reference(result)) fault("wrong value");
    value_ = std::move(result);
  }

  void count_step() {
    const bool is_accepted = seen_[0]->is_accepted;
    ++counts[is_accepted ? "accepted" : "refused"];
    ++counts[(is_accepted ? "accepted " : "refused ") + step_->name];
    if (!is_accepted) {
      counts["refused for its placements"] += step_->expected.is_defined ? 1 : 0;
      return;
    }
    const Layout& x = step_->operands[0].layout;
    const char* kinds[] = {"Partial<Sum>", "Partial<Max>", "Partial<Min>"};
    if (partial_axes(x) != 0) ++counts[kinds[int(reduction_of(x))]];
    for (int a = 0; a < x.axes; ++a) counts["nested against mesh order"] += depth_of(x, a) > 0 ? 1 : 0;
    counts["an empty piece"] += seen_.back()->piece.empty() && !seen_[0]->piece.empty() ? 1 : 0;
    counts["an empty tensor"] += seen_[0]->piece.empty() ? 1 : 0;
    counts["a scalar"] += step_->scalar >= 0 ? 1 : 0;
  }

  // A type knows only some of the sizes, and must still be accepted, with the placements that the run will give.
  void check_with_unknown_sizes() {
    const Index stream = counts["accepted"];
    Index drawn = detail::max_axes;
    std::vector<Layout> types;
    for (const Operand& operand : step_->operands) {
      Layout& type = types.emplace_back(operand.layout);
      for (int a = 0; a < type.axes; ++a)
        type.size[a] = reference::scrambled(stream, a, 2) == 0 ? typeshard::dyn : type.size[a];
      for (int d = 0; d < type.dims; ++d) {
        if (!detail::has(operand.units, d) && reference::scrambled(stream, drawn++, 2) == 0)
          type.extent[d] = typeshard::dyn;
      }
    }
    detail::InferResult outcome = by_rule(*step_, types);
    const Layout& actual = step_->expected.layout;
    if (step_->family == Family::top_k) outcome.layout.dtype = actual.dtype;
    if (!outcome.ok() || !rules::same_tensor(outcome.layout, actual).ok() ||
        pack_placements(outcome.layout) != pack_placements(actual)) {
      fault("wrong type");
    }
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
    std::vector<Dense> operands;
    bool has_terms = false;
    for (const Operand& operand : step_->operands) {
      operands.push_back(length_of(operands) == step_->carried ? value_.whole : operand.whole);
      has_terms = has_terms || (partial_axes(operand.layout) != 0 && reduction_of(operand.layout) == Reduction::sum);
    }
    const Dense expected = by_reference(*step_, operands);
    if (expected.shape != result.whole.shape) return false;
    const DType type = seen_[0]->layout.dtype;
    const double tolerance = 1e-11 * (1 + result.largest + (step_->carried < 0 ? 0 : value_.largest));
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      const double want = expected.values[i];
      const double got = result.whole.values[i];
      if (got == want || (std::isnan(got) && std::isnan(want))) continue;
      if (type == DType::i32 && std::fmod(got - want, 0x1p32) == 0) continue;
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

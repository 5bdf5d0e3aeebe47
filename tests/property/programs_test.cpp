// Random programs are refused as the documented table says, or give the one-device result; broken rules are caught.
#include <doctest/doctest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "property/gradients.hpp"
#include "property/trial.hpp"

namespace {

using namespace property;

// The sanitizer builds are not optimised, and ranks on a GPU take turns.
#if defined(TYPESHARD_TEST_CUDA)
constexpr Index meshes = 12;
#elif defined(__OPTIMIZE__)
constexpr Index meshes = 240;
#else
constexpr Index meshes = 30;
#endif
constexpr Index programs_each = 100;

TEST_CASE("the table has a row for each operation, and no other") {
  const Table table = parse_table(read_page());
  for (const Entry& entry : entries()) CHECK_MESSAGE(table.contains(entry.name) == has_row(entry), entry.name);
  CHECK(std::ssize(table) == std::count_if(entries().begin(), entries().end(), has_row));
}

TEST_CASE("each step of a random program is refused as the table says, or equals the reference") {
  const Table table = parse_table(read_page());
  Trial trial;
  for (Index stream = 0; stream < meshes; ++stream) trial.run(draw_batch(table, stream, programs_each), by_library);
  for (const auto& fault : trial.faults) FAIL_CHECK(fault.second);

  const Index programs = meshes * programs_each;
  const auto at_least = [&](const std::string& what, Index least) { CHECK_MESSAGE(trial.counts[what] >= least, what); };
  at_least("programs", programs);
  at_least("accepted", 2 * programs);
  at_least("refused", programs);
  at_least("refused for its placements", programs / 2);
  for (const char* kind : {"Partial<Sum>", "Partial<Max>", "Partial<Min>", "nested against mesh order",
                           "an empty piece", "an empty first piece", "an empty tensor", "a scalar"}) {
    at_least(kind, programs / 100);
  }
  for (const Entry& entry : entries()) {
    at_least("accepted " + entry.name, programs / 500);
    if (entry.options.is_ever_refused) at_least("refused " + entry.name, programs / 3000);
  }
  for (const char* kind : {"traffic in ring_attention", "traffic in RoutedExperts"}) at_least(kind, programs / 1000);
}

TEST_CASE("the gradients of a random program equal differences of the reference") {
  const Table table = parse_table(read_page());
  GradientTrial trial;
  for (Index stream = 0; stream < meshes / 2; ++stream) trial.run(draw_batch(table, stream, programs_each));
  for (std::size_t i = 0; i < std::min<std::size_t>(trial.faults.size(), 5); ++i) FAIL_CHECK(trial.faults[i]);
  CHECK(trial.compared["a + b"] > 0);
  // The smaller samples are too small to meet every operation inside its domain.
  for (const Entry& entry : entries()) {
    const bool takes_gradient = !detail::has(entry.options.constants, 0);
    if (meshes > 100 && takes_gradient) CHECK_MESSAGE(trial.compared[entry.name] >= meshes / 30, entry.name);
  }
}

#ifndef TYPESHARD_TEST_CUDA

Trial with_dry_runs(Index batches, Library dry_library) {
  const Table table = parse_table(read_page());
  Trial trial;
  for (Index stream = 0; stream < batches; ++stream) {
    const Programs batch = draw_batch(table, meshes + stream, programs_each);
    const Index rank = reference::scrambled(stream, 0, ranks_of(batch.grid));
    trial.run(batch, by_library, observe_dry(batch, dry_library, rank), rank);
  }
  return trial;
}

TEST_CASE("a dry run of a random program has the layouts and the traffic of a real rank") {
  Trial trial = with_dry_runs(meshes / 6, by_dry_run);
  for (const auto& fault : trial.faults) FAIL_CHECK(fault.second);
  CHECK(trial.counts["traffic in a dry run"] >= meshes);
}

TEST_CASE("a dry run that departs from the real one is caught") {
  const Library careless = [](const Step& step, const Arrays& in) {
    if (step.name() == "relu") throw typeshard::Error("typeshard: refused");
    in[0]->rank().traffic().bytes_received += 1;
    return by_dry_run(step, in);
  };
  const Trial trial = with_dry_runs(3, careless);
  CHECK(trial.faults.contains("a dry run gives another result"));
  CHECK(trial.faults.contains("a dry run has other traffic"));
}

// The same bytes under another label: how a wrong rule would see them. They are cut or padded to that label's piece, so
// that later steps stay within bounds.
Array relabelled(const Array& x, const Layout& layout) {
  Array y = allocate(x->mesh, layout, own_box(x->mesh, layout), site);
  fill_identity(*y, detail::Reduction::sum);
  x->rank().queue().download(x->data, y->data, std::min(x->bytes(), y->bytes()));
  return y;
}

Array relu_of_terms(const Step& step, const Arrays& in) {
  if (step.name() != "relu") return by_library(step, in);
  const Layout& layout = in[0]->layout;
  return relabelled(by_library(step, {relabelled(in[0], replicated_on(layout, partial_axes(layout)))}), layout);
}

Array addend_on_every_rank(const Step& step, const Arrays& in) {
  if (step.name() != "a + b" || partial_axes(in[1]->layout) != 0) return by_library(step, in);
  Layout layout = in[1]->layout;
  for (int a = 0; a < layout.axes; ++a) {
    const Placement& other = in[0]->layout.placement[a];
    if (other.is_partial() && layout.placement[a].is_replicate()) layout.placement[a] = other;
  }
  return by_library(step, {in[0], relabelled(in[1], layout)});
}

Array maximum_as_sum(const Step& step, const Arrays& in) {
  const Array y = by_library(step, in);
  Layout layout = y->layout;
  for (Placement& p : layout.placement) p.reduction = step.name() == "max<Dim>" ? Reduction::sum : p.reduction;
  return relabelled(y, layout);
}

Array softmax_of_pieces(const Step& step, const Arrays& in) {
  const Array& x = in[0];
  if (step.name() != "softmax<Dim>" || !step.expected.is_legal) return by_library(step, in);
  return alias(*by_library(step, {piece_as_local(x, site)}), x->mesh, x->layout, x->box);
}

Array nesting_forgotten(const Step& step, const Arrays& in) {
  const Array y = by_library(step, in);
  Layout layout = y->layout;
  for (Placement& p : layout.placement) p.order = step.name().starts_with("a ") ? 0 : p.order;
  renumber(layout);
  return relabelled(y, layout);
}

Array reshape_unchecked(const Step& step, const Arrays& in) {
  return step.name() == "reshape" ? relabelled(in[0], step.expected.layout) : by_library(step, in);
}

Array operand_gathered(const Step& step, const Arrays& in) {
  if (!step.name().starts_with("matmul") || partial_axes(in[1]->layout) != 0) return by_library(step, in);
  return by_library(step, {in[0], move_now(in[1], nullptr, {}, nullptr, site)});
}

Array partial_input_refused(const Step& step, const Arrays& in) {
  if (step.name().starts_with("linear") && partial_axes(in[0]->layout) != 0)
    throw typeshard::Error("typeshard: refused");
  return by_library(step, in);
}

Array last_bit_by_rank(const Step& step, const Arrays& in) {
  Array y = by_library(step, in);
  if (!step.name().ends_with("norm")) return y;
  const Dense by_rank = reference::scalar(1 + 0x1p-52 * double(y->mesh.index()));
  const Array factor = array_from(y->mesh, rules::scalar_like(y->layout), by_rank);
  return detail::run_on_arrays<Device, double, double, double>(op::multiply{}, site, y, factor);
}

TEST_CASE("broken rules are caught") {
  struct Breakage {
    Library library;
    Texts faults;
  };
  const Breakage breakages[] = {
      {relu_of_terms, {"accepts what is illegal", "wrong value"}},
      {addend_on_every_rank, {"wrong value"}},
      {maximum_as_sum, {"wrong layout", "wrong value"}},
      {softmax_of_pieces, {"wrong value"}},
      {nesting_forgotten, {"wrong layout", "wrong value"}},
      {reshape_unchecked, {"accepts what is illegal", "wrong value"}},
      {operand_gathered, {"hidden traffic"}},
      {partial_input_refused, {"refuses what is legal"}},
      {last_bit_by_rank, {"replicas differ"}},
  };
  const Table table = parse_table(read_page());
  for (const Breakage& breakage : breakages) {
    Trial trial;
    Index stream = 0;
    for (const std::string& fault : breakage.faults) {
      while (!trial.faults.contains(fault) && stream < 30)
        trial.run(draw_batch(table, stream++, programs_each), breakage.library);
      CHECK_MESSAGE(trial.faults.contains(fault), "breakage ", &breakage - breakages, " does not show as: ", fault);
    }
  }
}

TEST_CASE("a page that has drifted from the library is caught") {
  const Texts edits[] = {
      {"`Sum`: `a` or `b`", "`Sum`: `a` and `b`", "refuses what is legal"},
      {"`Max`: `x`", "", "accepts what is illegal"},
      {"`K`: exchanged", "", "hidden traffic"},
      {"`v`: `Partial<Sum>`", "`v`: exchanged", "wrong layout"},
  };
  for (const Texts& edit : edits) {
    std::string page = read_page();
    const Table table = parse_table(page.replace(page.find(edit[0]), edit[0].size(), edit[1]));
    Trial trial;
    for (Index stream = 0; stream < 300 && !trial.faults.contains(edit[2]); ++stream) {
      trial.run(draw_batch(table, stream, programs_each), by_library);
    }
    CHECK_MESSAGE(trial.faults.contains(edit[2]), edit[0]);
  }
}

#endif

}  // namespace

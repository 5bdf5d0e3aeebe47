// Operations along the rows of an array. Where the rows are split, ranks exchange a few numbers for each, once.
#pragma once

#include "typeshard/compute/fitting.hpp"
#include "typeshard/compute/operands.hpp"
#include "typeshard/compute/shapes.hpp"
#include "typeshard/core/trace.hpp"

namespace typeshard::detail::compute {

// What `gather_bytes` returned.
template <class Statistic>
Parts<Statistic> parts_in(const TensorImpl& gathered) {
  return {gathered.as<const Statistic>(), gathered.layout.extent[0]};
}

// An array seen as rows that run along its dimensions from `first` on.
class SplitRows {
 public:
  SplitRows(const TensorImpl& x, int first, const CallSite& site)
      : x_(x),
        site_(site),
        axes_(axes_splitting(x.layout, dim_range(first, x.layout.dims))),
        rows_{product(x.box.extent, 0, first), product(x.box.extent, first, x.box.dims), x.box.offset[first],
              product(x.layout.extent, first, x.layout.dims)} {}

  // `offset` means something only if the rows run along one dimension.
  const Rows& rows() const { return rows_; }
  bool is_split() const { return group_size(x_.layout, axes_) > 1; }

  // Room for a kernel to write this rank's statistics.
  template <class Statistic>
  Statistic* own(Index per_row = 1) {
    statistics_ = allocate_bytes(x_.mesh, rows_.count * per_row * static_cast<Index>(sizeof(Statistic)), site_);
    return statistics_->as<Statistic>();
  }

  // Replaces them with those of every part.
  template <class Statistic>
  Parts<Statistic> gather() {
    statistics_ = gather_bytes(*statistics_, axes_, mix_layout(mix_text(0, site_.operation), x_.layout), site_);
    return parts_in<Statistic>(*statistics_);
  }

  const Array& statistics() const { return statistics_; }

 private:
  const TensorImpl& x_;
  const CallSite& site_;
  Mask axes_;
  Rows rows_;
  Array statistics_;
};

// Exchanges `dim` with the last dimension; doing so twice restores the array.
inline Array swap_with_last(const Array& x, int dim, const CallSite& site) {
  return dim == x->layout.dims - 1 ? x : swap_dims(x, dim, x->layout.dims - 1, site);
}

// Layer norm if there is a bias, else RMS norm.
template <Device D, Floating T, Floating W>
[[gnu::noinline]] Array norm(const Array& input, const Array& scale, const Array* shift, double eps,
                             const CallSite& site) {
  const DeviceMesh& mesh = enter({&input, &scale, shift}, site);
  const bool centred = shift != nullptr;
  require_scale(eps, "eps", mesh, site);
  check_arguments(mesh, {argument_bits(eps)}, site);
  const Judge infer = [](const Given& given, Index) { return rules::norm(given[0], given[1], given.optional(2)); };
  Fitted fitted = fit_operands(infer, 0, {{&input, &scale, shift}}, mesh, site);
  const Array& x = fitted.operand[0];
  const Array& weight = fitted.operand[1];
  const Array& bias = fitted.operand[2];
  Array y = std::move(fitted.result);

  using Statistic = Moments<Wide<T>>;
  Queue& queue = mesh.rank().queue();
  SplitRows split(*x, x->layout.dims - weight->layout.dims, site);
  Parts<Statistic> parts;
  if (split.is_split()) {
    Kernels<D>::moments(queue, split.rows(), centred, split.own<Statistic>(), x->as<const T>());
    parts = split.gather<Statistic>();
  }
  Kernels<D>::normalise(queue, split.rows(), centred, parts, eps, y->as<T>(), x->as<const T>(), weight->as<const W>(),
                        centred ? bias->as<const W>() : nullptr);
  if (Tape* tape = recorder(mesh)) {
    const Mask needed = bit(0) | bit(1);
    Derivative derivative{Derivative::Of::norm, centred ? 1 : 0, 0, eps};
    if (!split.is_split()) {
      derivative.repeat = [](const Array(&uses)[3], const Derivative& about, const CallSite& call) {
        return norm<D, T, W>(uses[0], uses[1], uses[2] ? &uses[2] : nullptr, about.number, call);
      };
    }
    tape->record(y, {{&input, needed, x.get()}, {&scale, needed, weight.get()}, {shift, needed, bias.get()}},
                 derivative, site);
  }
  return y;
}

template <Device D, Floating T>
[[gnu::noinline]] Array softmax(const Array& input, int dim, const CallSite& site) {
  const DeviceMesh& mesh = enter({&input}, site);
  require(rules::softmax(input->layout, dim).status, mesh, site);
  const int d = rules::dim_in(input->layout, dim);
  check_arguments(mesh, {argument_bits(d)}, site);
  const Array x = swap_with_last(input, d, site);
  const Array y = allocate(mesh, x->layout, x->box, site);

  using Statistic = Exponentials<Wide<T>>;
  Queue& queue = mesh.rank().queue();
  SplitRows split(*x, x->layout.dims - 1, site);
  Parts<Statistic> parts;
  if (split.is_split()) {
    Kernels<D>::exponentials(queue, split.rows(), split.own<Statistic>(), x->as<const T>());
    parts = split.gather<Statistic>();
  }
  Kernels<D>::softmax(queue, split.rows(), parts, y->as<T>(), x->as<const T>());
  Array result = swap_with_last(y, d, site);
  if (Tape* tape = recorder(mesh)) {
    tape->record(result, {{&input}, {&result, always}}, Derivative{Derivative::Of::softmax, d}, site);
  }
  return result;
}

struct Winners {
  Array values;
  Array indices;
};

template <Device D, Element T>
[[gnu::noinline]] Winners top_k(const Array& input, int dim, Index k, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(input, site);
  const DeviceMesh& mesh = enter({&input}, site);
  check_arguments(mesh, {argument_bits(rules::dim_in(input->layout, dim)), argument_bits(k)}, site);
  require(rules::top_k(input->layout, dim, k, true).status, mesh, site);
  const int d = rules::dim_in(input->layout, dim);
  const Array x = swap_with_last(input, d, site);
  Layout layout = rules::top_k(x->layout, -1, k, true).layout;
  const Array values = allocate(mesh, layout, site);
  layout.dtype = DType::i64;
  const Array indices = allocate(mesh, layout, site);

  using Statistic = Candidate<Wide<T>>;
  Queue& queue = mesh.rank().queue();
  SplitRows split(*x, x->layout.dims - 1, site);
  Kernels<D>::best_of_rows(queue, split.rows(), k, split.own<Statistic>(k), x->as<const T>());
  const Workspace merged(mesh.rank(), values->box.count * static_cast<Index>(sizeof(Statistic)), site);
  Kernels<D>::best_of_parts(queue, split.rows().count, k, split.gather<Statistic>(),
                            reinterpret_cast<Statistic*>(merged.data()), values->as<T>(), indices->as<Index>());
  Winners winners{swap_with_last(values, d, site), swap_with_last(indices, d, site)};
  if (Tape* tape = recorder(mesh)) {
    tape->record(winners.values, {{&input}, {&winners.indices, always}}, Derivative{Derivative::Of::top_k, d}, site);
  }
  scope.finish(*winners.values);
  scope.add_argument(1);
  winners.indices = finished(scope, std::move(winners.indices), site);
  return winners;
}

template <Device D, Element T>
[[gnu::noinline]] Array argmax(const Array& x, int dim, const CallSite& site) {
  const TensorImpl& node = usable(x, site);
  const InferResult outcome = rules::argmax(node.layout, dim);
  require(outcome.status, node.mesh, site);
  const Array indices = top_k<D, T>(x, dim, 1, site).indices;
  return reinterpret(*indices, enter({&indices}, site), outcome.layout, own_box(node.mesh, outcome.layout), site);
}

template <Device D, Floating T, Integer Id>
[[gnu::noinline]] Array cross_entropy(const Array& scores, const Array& labels, Index ignored, double smoothing,
                                      const CallSite& site) {
  const DeviceMesh& mesh = enter({&scores, &labels}, site);
  require_fraction(smoothing, "label smoothing", mesh, site);
  check_arguments(mesh, {argument_bits(ignored), argument_bits(smoothing)}, site);
  const Aligned aligned = rules::cross_entropy(scores->layout, labels->layout);
  const Accepted accepted(aligned, mesh, site);
  const Array logits = accepted.operand(0, scores);
  const Array targets = accepted.operand(1, labels);
  Array loss = accepted.result();

  using Statistic = LogitSums<Wide<T>>;
  Queue& queue = mesh.rank().queue();
  SplitRows split(*logits, targets->layout.dims, site);
  const Rows& rows = split.rows();
  Kernels<D>::logit_sums(queue, rows, ignored, split.own<Statistic>(), logits->as<const T>(), targets->as<const Id>(),
                         id_guard(mesh, rows.whole_length, site));
  const Array own = allocate_bytes(mesh, sizeof(LossSum), site);
  Kernels<D>::sum_losses(queue, rows, ignored, smoothing, split.gather<Statistic>(), own->as<LossSum>(),
                         targets->as<const Id>());
  const Array all = gather_bytes(*own, shard_axes(targets->layout), mix_layout(0, logits->layout), site);
  Kernels<D>::mean_loss(queue, parts_in<LossSum>(*all), loss->as<Wide<T>>());
  if (Tape* tape = recorder(mesh)) {
    tape->record(loss,
                 {{&scores, always, logits.get()},
                  {&labels, always, targets.get()},
                  {&split.statistics(), always},
                  {&all, always}},
                 Derivative{Derivative::Of::cross_entropy, ignored, 0, smoothing}, site);
  }
  return loss;
}

}  // namespace typeshard::detail::compute

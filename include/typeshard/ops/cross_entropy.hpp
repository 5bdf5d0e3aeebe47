// The cross-entropy loss, of logits whose classes may be split.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/softmax.hpp"

namespace typeshard {

/// The last argument of `cross_entropy`, with PyTorch's meanings.
struct CrossEntropyOptions {
  double label_smoothing = 0;
  Index ignore_index = -100;
};

/// Whether `cross_entropy` gives the mean loss, or each target's.
enum class LossReduction : std::uint8_t { mean, none };

namespace detail {

template <std::floating_point T>
struct LogitSums {
  Exponentials<T> exponentials;
  // The target's logit, 0 in the other parts; and the sum of all the logits.
  T target, total;

  TYPESHARD_HOST_DEVICE void merge(const LogitSums& other) {
    exponentials.merge(other.exponentials);
    target += other.target;
    total += other.total;
  }
};

struct LossSum {
  double total, count;

  TYPESHARD_HOST_DEVICE void merge(const LossSum& other) {
    total += other.total;
    count += other.count;
  }
};

// For each row of the logits.
template <Floating T, class Assert>
struct MeasureLogits {
  Index offset, ignored;
  Assert check;
  LogitSums<Wide<T>>* out;

  template <class Row, Integer Id>
  TYPESHARD_KERNEL void operator()(const Row& row, const T* logits, const Id* targets) const {
    const auto target = static_cast<Index>(targets[row.index]);
    const T* x = logits + row.start();
    LogitSums<Wide<T>> sums{};
    if (target != ignored) {
      if (row.thread() == 0 && (target < 0 || target >= check.limit)) check.raise(target);
      // The sum goes first: its loads wait least for each other, so it brings the row from memory fastest.
      sums.total = row.reduce(Add{}, x);
      sums.exponentials = exponentials_of(row, x);
      if (target >= offset && target < offset + row.length) sums.target = x[target - offset];
    }
    if (row.thread() == 0) out[row.index] = sums;
  }
};

template <std::floating_point V>
struct RowLosses {
  CrossEntropyOptions options;
  double classes;
  Parts<LogitSums<V>> parts;

  TYPESHARD_KERNEL double of(Index row) const {
    const double smoothing = options.label_smoothing;
    const LogitSums<V> all = parts.merged(row);
    const double peak = all.exponentials.peak;
    // A term of weight 0 is left out, since a logit of -inf would turn it into NaN.
    double loss = math::log(all.exponentials.sum + 0.0);
    if (smoothing < 1) loss += (1 - smoothing) * (peak - all.target);
    if (smoothing > 0) loss += smoothing * (peak - all.total / classes);
    return loss;
  }

  template <std::floating_point Y, Integer Id>
  TYPESHARD_KERNEL void operator()(Index row, Y* losses, const Id* targets) const {
    losses[row] = static_cast<Index>(targets[row]) == options.ignore_index ? 0 : static_cast<Y>(of(row));
  }
};

// For the targets, as one row.
template <std::floating_point V>
struct SumLosses {
  RowLosses<V> losses;
  LossSum* out;

  template <class Row, Integer Id>
  TYPESHARD_KERNEL void operator()(const Row& row, const Id* targets) const {
    LossSum own{};
    for (Index i = row.thread(); i < row.length; i += Row::threads) {
      if (static_cast<Index>(targets[i]) != losses.options.ignore_index) own.merge({losses.of(i), 1});
    }
    own = {row.all_reduce(Add{}, own.total), row.all_reduce(Add{}, own.count)};
    if (row.thread() == 0) *out = own;
  }
};

// With nothing counted, 0 / 0 gives the NaN that is wanted.
struct MeanLoss {
  Parts<LossSum> parts;

  template <std::floating_point V>
  TYPESHARD_KERNEL void operator()(Index /*only*/, V* loss) const {
    const LossSum all = parts.merged(0);
    *loss = static_cast<V>(all.total / all.count);
  }
};

// For each row of the logits, which their gradient may replace.
template <Floating T>
struct LossGradientRow {
  using V = Wide<T>;

  CrossEntropyOptions options;
  Rows rows;
  Parts<LogitSums<V>> sums;
  // None if each row has a gradient of its own.
  Parts<LossSum> losses;
  // In reproducible mode, what the backward pass multiplies its loss by; else 0. Rounded on its own, a micro-batch's
  // weight would not cancel its count.
  double weight;

  template <class Row, Integer Id>
  TYPESHARD_KERNEL void operator()(const Row& row, T* dx, const V* dy, const T* logits, const Id* targets) const {
    T* out = dx + row.start();
    const T* x = logits + row.start();
    if (static_cast<Index>(targets[row.index]) == options.ignore_index) return row.map(Identity{}, out, Input<T>{});
    double share = losses.count > 0 ? *dy / losses.merged(0).count : dy[row.index];
    if (losses.count > 0 && weight != 0 && *dy == static_cast<V>(weight))
      share = static_cast<V>(weight / losses.merged(0).count);
    const Exponentials<V> all = sums.merged(row.index).exponentials;
    const auto scale = static_cast<V>(share / all.sum);
    const auto spread = static_cast<V>(share * options.label_smoothing / static_cast<double>(rows.whole_length));
    const auto gradient = [=, peak = all.peak](const auto& logit)
                              TYPESHARD_KERNEL_LAMBDA { return math::exp_for<T>(logit - peak) * scale - spread; };
    const Index target = static_cast<Index>(targets[row.index]) - rows.offset;
    const bool has_target = row.thread() == 0 && target >= 0 && target < row.length;
    const V at_target = has_target ? gradient(static_cast<V>(x[target])) : 0;
    row.sync();
    row.map(vectorized(gradient), out, x);
    row.sync();
    if (has_target) out[target] = convert<T>(at_target - static_cast<V>(share * (1 - options.label_smoothing)));
  }
};

template <LossReduction How>
struct CrossEntropyOp {
  static constexpr const char* name = "cross_entropy";
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::reduced};

  CrossEntropyOptions options;

  // 16 bits would be too coarse for the result.
  static constexpr Aligned rule(const Layout& logits, const Layout& targets) {
    if (!is_floating(logits.dtype)) return rules::refuse_integer(logits.dtype);
    if (is_floating(targets.dtype)) return rules::refuse_floating(targets.dtype);
    if (logits.dims != targets.dims + 1) return rules::refuse_dims(logits, targets.dims + 1);
    Pattern pattern;
    pattern.add(logits, Role::opaque, 0);
    pattern.add(targets, Role::opaque, 0);
    pattern.dtype = wide_type(logits.dtype);
    if (How == LossReduction::none) pattern.keep(0, targets.dims);
    Aligned aligned(pattern);
    aligned.outcome.layout = autograd::whole_layout(aligned.outcome.layout);
    return aligned;
  }
  Digest digest(const OpCall& /*call*/) const {
    return digest_of_arguments(options.label_smoothing, options.ignore_index);
  }
  static Mask independent_dims(const OpCall& call) { return dims_before(call, -1); }

  template <Device D, Floating T, Integer Id>
  auto forward(const Context<D>& ctx, Out<Wide<T>> loss, In<T> logits, In<Id> targets) const {
    using Sums = LogitSums<Wide<T>>;
    require_fraction(options.label_smoothing, "label smoothing", ctx->mesh, ctx->site);
    const Rows rows(*logits, targets.dims());
    const Array sums = gather_statistics<Sums>(ctx, *logits, rows.axes, rows.count, [&](Sums* out) {
      auto check = id_assert(ctx, rows.whole_length);
      for_each_row(ctx, MeasureLogits<T, decltype(check)>{rows.offset, options.ignore_index, check, out}, rows.count,
                   rows.length, logits, targets);
    });
    const RowLosses<Wide<T>> each{options, static_cast<double>(rows.whole_length), {*sums, rows.count}};
    Array losses;
    if constexpr (How == LossReduction::none) {
      ctx.for_each(each, rows.count, loss, targets);
    } else {
      losses = gather_statistics<LossSum>(ctx, *targets, shard_axes(targets->layout), 1, [&](LossSum* out) {
        for_each_row(ctx, SumLosses<Wide<T>>{each, out}, 1, rows.count, targets);
      });
      ctx.for_each(MeanLoss{{*losses, 1}}, 1, loss);
      if constexpr (std::same_as<D, Cpu>) {
        if (Reproducible* mode = ctx->rank().reproducible()) {
          const TensorRef<double> terms = ctx.template empty_like<double>(targets),
                                  mean = ctx.template empty_like<double>(loss);
          ctx.for_each(each, rows.count, terms, targets);
          mode->sum(*mean, SummedDims{&*terms, 0, terms.dims()}, Parts<LossSum>(*losses, 1).merged(0).count, ctx->site);
          *loss.data() = static_cast<Wide<T>>(mode->mean_loss = *mean.data());
        }
      }
    }
    return ctx.save_for_backward(logits, targets, sums, losses);
  }

  template <Device D, Floating T, Integer Id>
  void backward(const Context<D>& ctx, Out<T> dx, Out<Id> /*none*/, In<Wide<T>> dy, In<T> logits, In<Id> targets,
                const Array& sums, const Array& losses) const {
    const Rows rows(*logits, targets.dims());
    overwrite_if_free(dx, logits);
    for_each_row(ctx,
                 LossGradientRow<T>{options,
                                    rows,
                                    {*sums, rows.count},
                                    losses ? Parts<LossSum>(*losses, 1) : Parts<LossSum>(),
                                    ctx->rank().reproducible() != nullptr ? ctx->rank().gradients().loss_weight : 0},
                 rows.count, rows.length, dx, dy, logits, targets);
  }
};

}  // namespace detail

namespace op {

struct cross_entropy : CrossEntropyOp<LossReduction::mean> {};

}  // namespace op

/// The mean loss of logits [rows..., classes] over the targets [rows...] that are not ignored, as a replicated
/// scalar, a float for 16-bit logits; NaN if all are. Split classes exchange four numbers a row, and split rows two
/// numbers in all. With `LossReduction::none`, each target's loss instead, or 0 if it is ignored, split as the rows
/// are.
template <LossReduction How = LossReduction::mean, detail::AnyTensor Logits, detail::AnyTensor Targets>
auto cross_entropy(const Logits& logits, const Targets& targets, const CrossEntropyOptions& options = {},
                   detail::SourceLocation where = {}) {
  using Op = std::conditional_t<How == LossReduction::mean, op::cross_entropy, detail::CrossEntropyOp<How>>;
  Op op{};
  op.options = options;
  return detail::call_op(where, op, logits, targets);
}

}  // namespace typeshard

// The gradients that sum over a batch. One rank adds up all the rows of an element, in their global order, and carries
// on from there in the next micro-batch; so neither the mesh nor the micro-batches show in the sum.
#pragma once

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/reproducible/product.hpp"

namespace typeshard::detail::reproducible {

using autograd::GradNode;

// What one use of an operand adds to its gradient.
class RunningSum {
 public:
  struct Kind {
    enum : std::uint8_t { terms, rows, lookups, products, experts } of;
    // Of a product: how many of the dimensions come from its left operand.
    int left_dims = 0;
    bool operator==(const Kind&) const = default;
  };

  // `layout` has the type in which the sum is kept.
  RunningSum(Kind kind, const DeviceMesh& mesh, const Layout& layout, const CallSite& site)
      : kind_(kind), site_(site), total_(unallocated(mesh, layout, own_box(mesh, layout))) {}

  bool is_like(Kind kind, const DeviceMesh& mesh, const Layout& layout) const {
    if (kind != kind_ || &mesh != &total_->mesh) return false;
    return kind.of < Kind::products ? with_placements(layout, {}) == with_placements(total_->layout, {})
                                    : layout == total_->layout;
  }

  // Collective. A micro-batch of one row, for one, is not split as the others are.
  void move_to(const Layout& layout) {
    if (layout == total_->layout) return;
    for (Array* part : {&total_, &errors_}) {
      if (*part) *part = detail::move_to(**part, {total_->mesh, layout}, site_);
    }
  }

  // This rank's piece, which starts as zeros.
  const TensorImpl& total() {
    if (!total_->storage) {
      materialize(*total_, site_);
      fill_identity(*total_, Reduction::sum);
    }
    return *total_;
  }

  void add(const Array& term) {
    const Array wide = converted(term, total_->layout.dtype, site_);
    total_ = total_->storage ? autograd::Engine::of(term->rank()).sums().add(std::move(total_), wide, site_) : wide;
  }

  // The piece is `matrices` of [m, n]; number `index` gains the sum over the rows of a [rows, m] and b [rows, n]. Rows
  // that do not fill a run of `batch_rows` wait for the next call, unless there will be none.
  template <std::floating_point V>
  void add_products(Index index, Index m, Index n, Index rows, const V* a, const V* b) {
    if (m == 0 || n == 0) return;
    if (!total_->storage) materialize(*total_, site_);
    matrices_.resize(to_size(total_->box.count / (m * n)), {m, n});
    Matrix& matrix = matrices_[to_size(index)];
    const auto keep = [&](Index count) {
      if (count == 0) return;
      if (!matrix.waiting) matrix.waiting = allocate_flat(total_->mesh, dtype_of<V>, batch_rows * (m + n), site_);
      std::copy_n(std::exchange(a, a + count * m), count * m, matrix.waiting->as<V>() + matrix.rows * m);
      std::copy_n(std::exchange(b, b + count * n), count * n,
                  matrix.waiting->as<V>() + batch_rows * m + matrix.rows * n);
      matrix.rows += count;
      rows -= count;
    };
    if (matrix.rows > 0) keep(min(rows, batch_rows - matrix.rows));
    if (matrix.rows == batch_rows) flush<V>(index);
    if (const Index now = may_continue ? rows / batch_rows * batch_rows : rows; now > 0) {
      multiply<V>(index, now, std::exchange(a, a + now * m), std::exchange(b, b + now * n));
      rows -= now;
    }
    keep(rows);
  }

  // Of a matrix with a column for each element of the piece, which is in double. Each addition's error is summed too
  // (Knuth's TwoSum), so that a long sum is as accurate as a pairwise one.
  template <std::floating_point V>
  void add_rows(Index rows, const V* x) {
    const Index columns = total().box.count;
    if (!errors_) errors_ = duplicate(*total_, total_->mesh, total_->layout, total_->box, site_);
    cpu::in_parallel(columns, 8 * ceil_div(cpu::least_share, 8 * max(rows, 1)), [&](Index begin, Index end) {
      cpu::dispatch<AddRows>(rows, end - begin, x + begin, columns, total_->as<double>() + begin,
                             errors_->as<double>() + begin);
    });
  }

  Array finish() {
    for (Index i = 0; i < std::ssize(matrices_); ++i)
      with_wide_type(total_->layout.dtype, [&]<class V>(V /*type*/) { flush<V>(i); });
    for (Index i = 0; errors_ && i < total_->box.count; ++i) {
      if (double& sum = total_->as<double>()[i]; __builtin_isfinite(sum)) sum += errors_->as<double>()[i];
    }
    total();
    return std::move(total_);
  }

  bool may_continue = false;

 private:
  struct Matrix {
    Index m, n;
    bool is_started = false;
    // Room for `batch_rows` of a, and then of b.
    Array waiting{};
    Index rows = 0;
  };

  struct AddRows {
    template <int Bytes, std::floating_point V>
    TYPESHARD_INLINE static void run(Index rows, Index columns, const V* x, Index stride, double* sums,
                                     double* errors) {
      constexpr int w = Bytes / 8;
      // A few rows at a time keep the reads in runs.
      for (Index top = 0; top < rows; top += 8) {
        for (Index j = 0, left = columns; left > 0; j += w, left -= w) {
          auto sum = cpu::load_next<w>(sums + j, left), error = cpu::load_next<w>(errors + j, left);
          for (Index i = top; i < min(top + 8, rows); ++i) {
            const auto term = __builtin_convertvector(cpu::load_next<w>(x + i * stride + j, left), cpu::Vec<double, w>);
            const auto next = sum + term, taken = next - sum;
            error += (sum - (next - taken)) + (term - taken);
            sum = next;
          }
          cpu::store_next<w>(sums + j, left, sum);
          cpu::store_next<w>(errors + j, left, error);
        }
      }
    }
  };

  template <std::floating_point V>
  void multiply(Index index, Index rows, const V* a, const V* b) {
    Matrix& matrix = matrices_[to_size(index)];
    multiply_batch(total_->rank(), matrix.m, matrix.n, rows, a, b, total_->as<V>() + index * matrix.m * matrix.n,
                   std::exchange(matrix.is_started, true), site_);
  }

  template <std::floating_point V>
  void flush(Index index) {
    Matrix& matrix = matrices_[to_size(index)];
    const Array waiting = std::move(matrix.waiting);
    const V* a = waiting ? waiting->as<V>() : nullptr;
    multiply<V>(index, std::exchange(matrix.rows, 0), a, waiting ? a + batch_rows * matrix.m : nullptr);
  }

  Kind kind_;
  CallSite site_;
  Array total_;
  Array errors_;
  std::vector<Matrix> matrices_;
};

// A rank's running sums. Inside `accumulate_grad`, a parameter has one for each of its uses in a backward pass, and
// they meet only at the end, in the order in which one pass would have added them.
class RunningSums {
 public:
  explicit RunningSums(Rank& rank) : rank_(rank) {}

  // Calls add(sum) with the sum for this use of the tensor that the node made. `layout` has that tensor's shape.
  template <std::invocable<RunningSum&> Add>
  void with_sum(const autograd::Destination& to, RunningSum::Kind kind, const DeviceMesh& mesh, const Layout& layout,
                const CallSite& site, Add add) {
    std::vector<Layout> views;
    GradNode* target = parameter_behind(to.node, &views);
    if (target == nullptr) views.clear();
    Use once{Ref<GradNode>::share(target != nullptr ? *target : to.node), std::move(views), {kind, mesh, layout, site}};
    if (target == nullptr || rank_.gradients().accumulating == 0) {
      add(once.sum);
      return deliver(once, once.target->is_leaf() ? nullptr : to.replica_set);
    }
    GradNode* holder = autograd::holder_of_gradient(*target);
    if (holder == nullptr) return;
    const autograd::PipelineContext& pipeline = engine().pipeline();
    std::vector<Use*>& uses = by_parameter_[holder];
    auto use = std::ranges::find_if(uses, [&](const Use* other) {
      return other->stage == pipeline.stage && other->visit != target->visit && other->sum.is_like(kind, mesh, layout);
    });
    if (use == uses.end()) {
      once.target = Ref<GradNode>::share(*holder);
      once.stage = pipeline.stage;
      use = uses.insert(use, open_.emplace_back(std::make_unique<Use>(std::move(once))).get());
    }
    (*use)->visit = target->visit;
    (*use)->sum.may_continue = !pipeline.is_only_micro_batch;
    (*use)->sum.move_to(layout);
    add((*use)->sum);
    if (holder != target) rank_.log().merge(holder->gradient_lineage, target->gradient_lineage);
  }

  // The parameter of which `node` is only another shape, type or placement, or null. `views` gets the layouts before
  // and after each change of shape, from the last.
  static GradNode* parameter_behind(GradNode& node, std::vector<Layout>* views = nullptr) {
    GradNode* at = &node;
    for (; !at->is_leaf() && at->fn->keeps_order; at = at->edges[0].source.get()) {
      if (&at->edges[0].source->mesh != &at->mesh) return nullptr;
      if (views != nullptr && at->fn->kind == GradFn::Kind::view)
        views->insert(views->end(), {at->layout, at->edges[0].layout});
    }
    return at->is_leaf() && !at->is_finished_at_once ? at : nullptr;
  }

  // Terms are added in the order in which they come, whatever their placements.
  void accumulate(GradNode& node, Array term, const autograd::ReplicaSet* replica_set) {
    if (const Mask axes = partial_axes(term->layout); axes != 0) {
      if (group_size(term->layout, axes) > 1) {
        refuse_as_irreproducible(rank_, node.site,
                                 "a gradient that ranks add up from work on their own pieces, as through to_local of "
                                 "this tensor, since its terms depend on the mesh; compute on whole tensors");
      }
      term = alias(*term, term->mesh, replicated_on(term->layout, axes), term->box);
    }
    if (!node.is_leaf() || node.is_finished_at_once || rank_.gradients().accumulating == 0)
      return add_term(node, std::move(term), replica_set);
    const Layout wide = as_type(term->layout, wide_type(term->layout.dtype));
    with_sum({node, nullptr}, {RunningSum::Kind::terms}, term->mesh, wide, node.site,
             [&](RunningSum& sum) { sum.add(term); });
  }

  void finish() {
    for (const std::unique_ptr<Use>& use : open_) {
      deliver(*use, nullptr);
      const std::vector<Use*>& uses = by_parameter_[use->target.get()];
      use->target->use_count = std::ssize(uses);
      if (use.get() == uses.back()) engine().reducer().finalize(*use->target);
    }
    open_.clear();
    by_parameter_.clear();
  }

  void abandon() noexcept {
    for (const std::unique_ptr<Use>& use : open_) autograd::invalidate_grad(*use->target);
    open_.clear();
    by_parameter_.clear();
  }

 private:
  struct Use {
    Ref<GradNode> target;
    std::vector<Layout> views;
    RunningSum sum;
    Index stage = 0, visit = 0;
  };

  autograd::Engine& engine() const { return autograd::Engine::of(rank_); }

  void deliver(Use& use, const autograd::ReplicaSet* replica_set) const {
    GradNode& target = *use.target;
    Array term = converted(use.sum.finish(), target.layout.dtype, target.site);
    for (std::size_t i = 0; i < use.views.size(); i += 2) {
      const Layout before = as_type(use.views[i + 1], target.layout.dtype);
      term = alias(*engine().sums().moved(std::move(term), as_type(use.views[i], before.dtype), target), target.mesh,
                   before, own_box(target.mesh, before));
    }
    add_term(target, std::move(term), replica_set);
  }

  void add_term(GradNode& node, Array term, const autograd::ReplicaSet* replica_set) const {
    const autograd::Sums& sums = engine().sums();
    Ref<autograd::Term>* link = &node.terms;
    while (*link && (*link)->replica_set != replica_set) link = &(*link)->next;
    if (!*link) {
      *link = Ref<autograd::Term>(new autograd::Term{{}, std::move(term), replica_set, {}});
      return;
    }
    Array& sum = (*link)->value;
    // A slice costs nothing, so the sum goes to the term's placements if it has to move less that way.
    if (sum->layout != term->layout && !communicates(sum->layout, term->layout))
      sum = sums.moved(std::move(sum), term->layout, node);
    term = sums.moved(std::move(term), sum->layout, node);
    sum = sums.add(std::move(sum), term, node.site);
  }

  Rank& rank_;
  std::vector<std::unique_ptr<Use>> open_;
  std::unordered_map<const GradNode*, std::vector<Use*>> by_parameter_;
};

}  // namespace typeshard::detail::reproducible

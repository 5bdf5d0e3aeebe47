// What `matmul_to` and `linear_to` will do between three tensor types, as a constant or for run-time sizes.
#pragma once

#include <iosfwd>
#include <string>
#include <type_traits>

#include "typeshard/ops/matmul_to.hpp"
#include "typeshard/tensor/plan.hpp"

namespace typeshard {

/// How one sharded product runs. Get one from `matmul_plan` or `linear_plan`. Ranks are numbered within the mesh.
class ProductPlan {
 public:
  constexpr ProductPlan(const detail::ProductStrategy& strategy, Index most_bytes, const detail::AxisNames& names)
      : strategy_(strategy), most_bytes_(most_bytes), names_(names) {}

  /// The redistributions of the two operands to where they are multiplied, and of the product from there.
  constexpr Plan left() const { return {given(0), strategy_.local(0), names_}; }
  constexpr Plan right() const { return {given(1), strategy_.local(1), names_}; }
  constexpr Plan result() const { return {strategy_.local(2), given(2), names_}; }

  /// 1, unless a budget divides the product.
  constexpr Index panels() const { return strategy_.panels(); }

  /// What `mesh.traffic().bytes_received` grows by on a rank.
  constexpr Index bytes_received(Index rank) const { return strategy_.bytes_received(coordinate(rank)); }

  /// Two for each multiplication that the rank makes.
  constexpr double flops(Index rank) const {
    const detail::Coordinate at = coordinate(rank);
    return strategy_.flops(&at);
  }

  /// A bound on the tensor memory that a rank holds at once: its pieces of the three tensors, and their moved forms.
  constexpr Index peak_bytes(Index rank) const {
    const detail::Coordinate at = coordinate(rank);
    Index bytes = strategy_.buffer_bytes(&at);
    for (int t = 0; t < 3; ++t) bytes += box_of(given(t), at).count * size_of(given(t).dtype);
    return bytes;
  }

  /// The same three, for the rank where each is largest.
  constexpr Index max_bytes_received() const { return most_bytes_; }
  constexpr double max_flops() const { return strategy_.flops(nullptr); }
  constexpr Index max_peak_bytes() const {
    Index largest = 0;
    // By default the first rank has the largest piece of everything.
    for (Index rank = 0; rank < (given(0).splits != nullptr ? ranks() : 1); ++rank) {
      largest = detail::max(largest, peak_bytes(rank));
    }
    return largest;
  }

  friend std::string to_string(const ProductPlan& plan) { return plan.describe(); }

  template <class Chars>
  friend std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const ProductPlan& plan) {
    return out << plan.describe();
  }

 private:
  constexpr const detail::Layout& given(int t) const { return strategy_.product().tensor[t]; }
  constexpr Index ranks() const { return detail::product(given(0).size, 0, given(0).axes); }

  constexpr detail::Coordinate coordinate(Index rank) const {
    if (rank < 0 || rank >= ranks()) detail::fail({"a plan was asked about rank ", rank, " of a mesh of ", ranks()});
    return detail::coordinate_of(given(0).size, given(0).axes, rank);
  }

  const char* part_played_by(int label) const {
    const detail::ProductLabels& labels = strategy_.labels();
    if (strategy_.is_contracted(label)) return "the contracted dimension";
    if (detail::has(labels.in[0], label) == detail::has(labels.in[1], label)) return "the batch";
    return detail::has(labels.in[0], label) ? "the rows" : "the columns";
  }

  TYPESHARD_COLD friend std::string describe_splits(const ProductPlan& plan) {
    std::string out;
    for (int a = 0; a < plan.given(0).axes; ++a) {
      const detail::Placement& split = plan.strategy_.split(a);
      detail::append(out, {a > 0 ? ", " : "", plan.names_.at[a], " splits ",
                           split.is_shard() ? plan.part_played_by(split.dim) : "nothing"});
    }
    if (plan.panels() > 1) detail::append(out, {", in ", plan.panels(), " panels"});
    return out;
  }

  TYPESHARD_COLD std::string describe() const {
    std::string out = describe_splits(*this);
    detail::append(out, {"\n  left: ", describe_steps(left()), "\n  right: ", describe_steps(right()),
                         "\n  result: ", describe_steps(result()), "\n  a rank receives at most ", most_bytes_,
                         " bytes, holds at most ", max_peak_bytes(), ", and makes at most "});
    const std::string flops = std::to_string(max_flops());
    return out + flops.substr(0, flops.find_first_not_of("0123456789")) + " FLOPs";
  }

  detail::ProductStrategy strategy_;
  Index most_bytes_;
  detail::AxisNames names_;
  detail::Ref<detail::Erased> splits_ = keep_alive(given(0).splits);
};

namespace op {

/// The two operands and the result of `op::matmul` or `op::linear<>`. As a constant, or for run-time sizes.
template <class Product, bool IsConstant = true>
struct product_plan {
  template <AnyTensor A, AnyTensor B, AnyTensor C>
  static constexpr InferResult infer() {
    // These types may never be completed, which is what reports a mistake in one.
    for (const InferResult& outcome : {Traits<A>::outcome, Traits<B>::outcome, Traits<C>::outcome}) {
      if (!outcome.ok()) return outcome;
    }
    if (const Status status = check_operands_of<A, B, C>(kinds::standard); !status.ok()) return status;
    const Layout given[] = {Traits<A>::declared, Traits<B>::declared, Traits<C>::declared};
    const InferResult whole = replicated_product<Product>(as_operand(given[0]), as_operand(given[1]), {}).outcome;
    if (!whole.ok()) return whole;
    if (const Status status = rules::same_tensor(given[2], whole.layout); !status.ok()) return status;
    if (IsConstant && !(is_static(given[0]) && is_static(given[1]))) return Status{rule::product_plan_is_dynamic};
    return with_placements(whole.layout, pack_placements(given[2]));
  }
};

}  // namespace op

namespace detail {

// A search of static sizes, after so many steps. Each step is a constant expression of its own, small enough for every
// compiler's limit.
template <class Problem, int Steps>
inline constexpr ProductSearch searched = ProductSearch(searched<Problem, Steps - 1>).advance(80);
template <class Problem>
inline constexpr ProductSearch searched<Problem, 0> = ProductSearch(Problem::value);

template <class Problem, int Steps = 1>
constexpr const ProductSearch& finished_search() {
  // The strides keep the depth of instantiation low.
  if constexpr (searched<Problem, Steps>.is_done()) {
    return searched<Problem, Steps>;
  } else {
    return finished_search<Problem, Steps + 1 + Steps / 8>();
  }
}

template <class Product, AnyTensor A, AnyTensor B, AnyTensor C, Index Budget>
struct StaticProduct {
  static constexpr ShardedProduct value{
      {Traits<A>::declared, Traits<B>::declared, Infer<op::product_plan<Product>, A, B, C>::outcome.layout},
      Product::labels(copy_of(Traits<A>::declared), copy_of(Traits<B>::declared), nullptr),
      2,
      Budget};
};

template <class Product, AnyTensor A, AnyTensor B, AnyTensor C, Index Budget>
constexpr auto constant_product_plan() {
  using Inferred = Infer<op::product_plan<Product>, A, B, C>;
  if constexpr (!Inferred::ok) {
    return NoPlan<Reason<Inferred>>{};
  } else if constexpr (!finished_search<StaticProduct<Product, A, B, C, Budget>>().has_result()) {
    return NoPlan<CompileError<rule::memory_budget.id, op::product_plan<Product>, fact::given<Budget>>>{};
  } else {
    const ProductSearch& search = finished_search<StaticProduct<Product, A, B, C, Budget>>();
    return ProductPlan(search.result(), search.bytes(), MeshTraits<typename Traits<A>::mesh>::grid.names);
  }
}

template <class Product>
TYPESHARD_COLD ProductPlan product_plan_for_sizes(const DeviceMesh& mesh, const Extents (&shapes)[2],
                                                  const Layout (&declared)[3], Index budget, const CallSite& site) {
  mesh.rank().require_current(site);
  ShardedProduct product{.budget = budget};
  Layout* tensor = product.tensor;
  for (int t = 0; t < 2; ++t) tensor[t] = with_shape(mesh.grid().layout, declared[t].dtype, shapes[t]);
  for (int t = 0; t < 2; ++t) require(rules::same_tensor(tensor[t], declared[t]), mesh, site);
  const InferResult whole =
      replicated_product<Product>({&tensor[0], unit_dims(declared[0])}, {&tensor[1], unit_dims(declared[1])}, {})
          .outcome;
  require(whole.status, mesh, site);
  require(rules::same_tensor(tensor[2] = whole.layout, declared[2]), mesh, site);
  for (int t = 0; t < 3; ++t) tensor[t] = with_placements(tensor[t], pack_placements(declared[t]));
  product.labels = Product::labels(tensor[0], tensor[1], nullptr);
  const Ref<ChosenStrategy> chosen = StrategyCache::find(mesh, product, site);
  return {chosen->strategy, chosen->bytes, mesh.names()};
}

template <class Product, AnyTensor A, AnyTensor B, AnyTensor C, Index Budget>
struct ProductPlanner : decltype(constant_product_plan<Product, A, B, C, Budget>()) {
  using Constant = decltype(constant_product_plan<Product, A, B, C, Budget>());
  constexpr ProductPlanner() : Constant(constant_product_plan<Product, A, B, C, Budget>()) {}

  template <Index... E, Index... F>
  ProductPlan operator()(const typename Traits<A>::mesh& mesh, const Shape<E...>& left, const Shape<F...>& right,
                         MemoryBudget budget = MemoryBudget(Budget), SourceLocation where = {}) const {
    Reason<Infer<op::product_plan<Product, false>, A, B, C>>::raise();
    return product_plan_for_sizes<Product>(device_mesh_of(mesh), {extents_of(left), extents_of(right)},
                                           {Traits<A>::declared, Traits<B>::declared, Traits<C>::declared},
                                           budget.bytes,
                                           {std::same_as<Product, op::matmul> ? "matmul_plan" : "linear_plan", where});
  }
};

// nvcc 13 crashes on a variable template that deduces such a type.
template <class Product, class A, class B, class C, Index Budget>
using PlannerOf =
    ProductPlanner<Product, std::remove_cvref_t<A>, std::remove_cvref_t<B>, std::remove_cvref_t<C>, Budget>;

template <class... X>
concept MeshTensors = (MeshTensor<std::remove_cvref_t<X>> && ...);

}  // namespace detail

/// The `ProductPlan` of the `matmul_to` that makes a `C` from an `A` and a `B`, within `Budget`: a constant if
/// all their sizes are static, and otherwise `matmul_plan<A, B, C>(mesh, a_shape, b_shape)`. No communication.
template <class A, class B, class C, MemoryBudget Budget = MemoryBudget{}>
  requires detail::MeshTensors<A, B, C>
inline constexpr detail::PlannerOf<op::matmul, A, B, C, Budget.bytes> matmul_plan{};

/// The same for `linear_to`.
template <class X, class W, class Y, MemoryBudget Budget = MemoryBudget{}>
  requires detail::MeshTensors<X, W, Y>
inline constexpr detail::PlannerOf<op::linear<>, X, W, Y, Budget.bytes> linear_plan{};

}  // namespace typeshard

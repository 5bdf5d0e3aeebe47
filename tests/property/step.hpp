// One step of a random program, what an entry says about its operation, and how the library is made to take the step.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "property/table.hpp"
#include "support/gradients.hpp"
#include "typeshard/typeshard.hpp"

#ifndef TYPESHARD_TEST_CUDA
#include "typeshard/dry_run.hpp"
#endif

namespace property {

namespace detail = typeshard::detail;
namespace op = typeshard::op;
namespace rules = detail::rules;
using detail::Array;
using Arrays = std::vector<Array>;

inline constexpr detail::CallSite site{"a random program", detail::SourceLocation{}};

struct Entry;

struct Step {
  const Entry* entry = nullptr;
  std::vector<Operand> operands;
  // Which operand is the result of the step before, and which is passed as a scalar; or -1.
  Index carried = -1;
  Index scalar = -1;
  // The dimensions after the table's `A` and `B`, and how many `K` stands for.
  int dim = 0;
  int other_dim = 0;
  int inputs = 0;
  bool counts_from_last = false;
  Index start = 0;
  Index length = 0;
  // Drawn for every step, for the operations that have such options.
  double fraction = 0;
  bool flag = false;
  // Which of several results goes on.
  int result = 0;
  // Chooses the sizes that the operands' types do not know.
  Index stream = 0;
  // Whether a reshape's placements are left to the library.
  bool infers = false;
  // What rounding adds to the reference's result, while a gradient is checked.
  Dense rounding;
  Prediction expected;

  const std::string& name() const;
  detail::Number scalar_value() const { return scalar < 0 ? 0 : item(operands, scalar).whole[0]; }
};

class Random {
 public:
  explicit Random(Index stream) : stream_(stream) {}

  Index below(Index limit) { return reference::scrambled(stream_, drawn_++, limit); }
  bool percent(Index chance) { return below(100) < chance; }
  Index one_of(const Indices& choices) { return item(choices, below(length_of(choices))); }

 private:
  Index stream_;
  Index drawn_ = 0;
};

// A step whose operands have been drawn from the table's row, before the table is asked about it.
struct Draft {
  Step& step;
  Random& random;
  // Of the result.
  DType type;
  // Of the result's dimension that no operand has.
  Index new_extent = 0;
  // False if one device would refuse the arguments.
  bool is_defined = true;

  Operand& operand(Index k) const { return item(step.operands, k); }
  Layout& layout(Index k) const { return operand(k).layout; }
  Index extent() const { return layout(0).extent[step.dim]; }
};

template <class D>
struct Call {
  const Step& step;
  const Arrays& in;
};

// A generic lambda, compiled for each device that is checked.
struct Calls {
  template <class Generic>
  Calls(Generic generic) : on_device(generic) {
#ifndef TYPESHARD_TEST_CUDA
    dry = generic;
#endif
  }

  Array (*on_device)(Call<Device>);
#ifndef TYPESHARD_TEST_CUDA
  Array (*dry)(Call<typeshard::Dry>);
#endif
};

using Reference = Dense (*)(const Step&, const Denses&);

struct Options {
  // Draws arguments, and corrects what the table cannot say. False rejects the draw.
  bool (*sample)(Draft&) = nullptr;
  // How often it is drawn.
  Index weight = 3;
  // The element types that it is compiled for, if not double and int32_t; repeats make one likelier.
  std::vector<DType> types{};
  // The operands that may be the result of the step before, and those that get no gradient.
  unsigned carries = ~0U;
  unsigned constants = 0;
  // If the reference rounds, and so has no useful slope: the function whose gradient the operation has.
  Reference unrounded = nullptr;
  bool has_infinite_slope = false;
  double tolerance = 1e-11;
  bool is_ever_refused = true;
  bool traffic_depends_on_data = false;
};

struct Entry {
  // As in the table.
  std::string name;
  Reference reference;
  Calls call;
  Options options{};
};

inline const std::string& Step::name() const { return entry->name; }

inline Array by_library(const Step& step, const Arrays& in) { return step.entry->call.on_device({step, in}); }

inline constexpr const char* wrong_type = "wrong type";

// As the typed front does, this first asks the rule about types, which know only some of the sizes. What the run
// accepts they must accept too, with the placements that it gives.
[[gnu::noinline]] inline Array run_as(const detail::OpInfo& info, const void* op, const Step& step, const Arrays& in) {
  const auto forget = [&](Index& size, Index position) {
    if (reference::scrambled(step.stream, position, 2) == 0) size = typeshard::dyn;
  };
  const Array* given[detail::max_operands];
  Layout types[detail::max_operands];
  rules::OperandLayout asked[detail::max_operands];
  detail::UnitDims all_units = 0;
  for (int k = 0; k < info.operands; ++k) {
    given[k] = k < length_of(in) && k != step.scalar ? &item(in, k) : &detail::absent_array;
    if (!*given[k]) continue;
    const unsigned units = item(step.operands, k).units;
    Layout& type = types[k];
    type = (*given[k])->layout;
    for (int a = 0; a < type.axes; ++a) {
      forget(type.size[a], a);
      if (split_of(type, a) != nullptr) type.size[a] = typeshard::dyn;
    }
    type.splits = nullptr;
    for (int d = 0; d < type.dims; ++d) {
      if (!detail::has(units, d)) forget(type.extent[d], 8 * (k + 1) + d);
    }
    asked[k] = {&type, units};
    all_units |= detail::UnitDims{units} << (8 * k);
  }
  const detail::InferResult inferred = info.rule.ask(op, asked, 0).outcome;
  require(inferred.status, in[0]->mesh, site);

  detail::TensorImpl* more[detail::max_results] = {};
  Arrays results{Array(run_op(info, op, given, all_units, site.where, more))};
  for (int r = 1; r < info.results; ++r) results.emplace_back(more[r - 1]);
  const Layout& actual = results[0]->layout;
  if (!rules::same_tensor(inferred.layout, actual).ok() ||
      pack_placements(in[0]->rank().as_held(inferred.layout)) != pack_placements(actual))
    throw typeshard::Error(wrong_type);
  return item(results, step.result);
}

// As an element type: double or int32_t, whichever the operands have.
struct Any {};

template <class X, class T>
using With = std::conditional_t<std::is_same_v<X, Any>, T, X>;
template <class Y, class T>
struct ResultsWith {
  using type = detail::Types<With<Y, T>>;
};
template <class... Y, class T>
struct ResultsWith<detail::Types<Y...>, T> {
  using type = detail::Types<With<Y, T>...>;
};

// Y is the result's element type, or detail::Types of several; X are the operands'. Those past the end of `call.in`, or
// passed as scalars, are absent. Operands of other types than X must be refused by the rule.
template <class Y, class... X, class D, class Op>
Array run(Call<D> call, const Op& op) {
  using Real = detail::InfoFor<Op, D, typename ResultsWith<Y, double>::type, With<X, double>...>;
  using Whole = detail::InfoFor<Op, D, typename ResultsWith<Y, std::int32_t>::type, With<X, std::int32_t>...>;
  const bool is_real = is_floating(item(call.in, detail::traits_of<Op>.result_like)->layout.dtype);
  return run_as(is_real ? Real::value : Whole::value, &op, call.step, call.in);
}

// An operation is compiled again for each `Dim`, so only 0, 1, -1 and -2 are used.
inline bool can_name(int dim, int dims) { return dim < 2 || dim >= dims - 2; }

inline int named_dim(const Step& step, int dims) {
  return step.dim >= 2 || (step.counts_from_last && step.dim >= dims - 2) ? step.dim - dims : step.dim;
}

template <template <int> class Op, class Y, class... X, class D, class... Arguments>
Array run_along(Call<D> call, Arguments... arguments) {
  const int dim = named_dim(call.step, call.in[0]->layout.dims);
  if (dim >= 0) return dim == 0 ? run<Y, X...>(call, Op<0>{arguments...}) : run<Y, X...>(call, Op<1>{arguments...});
  return dim == -1 ? run<Y, X...>(call, Op<-1>{arguments...}) : run<Y, X...>(call, Op<-2>{arguments...});
}

template <class D, class T>
Array redistribute_as(const Array& x, const Layout& target) {
  using Backend = detail::Backend<D>;
  const detail::Combine combines[] = {Backend::template combine<T, Reduction::sum>,
                                      Backend::template combine<T, Reduction::max>,
                                      Backend::template combine<T, Reduction::min>};
  return move_now(x, nullptr, pack_placements(target), combines[int(reduction_of(x->layout))], site);
}

}  // namespace property

// Runs the cases that op_db_test.py writes, in every placement of their inputs that the rules accept, on 1, 2, 3 and 5
// ranks, and in random ones on meshes of two axes, their views, and dry runs. It prints a line for each case: how many
// splits it ran, and the first that differed from PyTorch, if any. In reproducible mode, all splits must also give
// the same bits.
#define DOCTEST_CONFIG_DISABLE
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <typeshard/dry_run.hpp>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "support/pieces.hpp"
#include "support/reproducible.hpp"

namespace {

using namespace typeshard;
using namespace support;
using detail::Array;

constexpr detail::CallSite site{"op_db", detail::SourceLocation{}};

struct Case {
  std::string name, equation;
  Dense arguments;
  // An input is "real", an "index", or a "scalar", which is not a tensor.
  std::vector<std::string> kinds;
  std::vector<Dense> inputs, results, gradients;
  Dense dy;

  double number(Index i) const { return arguments[i]; }
  Index whole(Index i) const { return static_cast<Index>(arguments[i]); }
  int dim() const { return whole(0) == 99 ? detail::all_dims : static_cast<int>(whole(0)); }
  detail::Number scalar(std::size_t k) const { return k < kinds.size() && kinds[k] == "scalar" ? inputs[k][0] : 0; }
};

template <class T>
T read() {
  T value{};
  std::cin >> value;
  return value;
}

Dense read_dense() {
  Dense x{Indices(read<std::size_t>()), {}};
  for (Index& extent : x.shape) extent = read<Index>();
  x.values.resize(static_cast<std::size_t>(reference::count_of(x.shape)));
  for (double& value : x.values) value = std::strtod(read<std::string>().c_str(), nullptr);
  return x;
}

bool read_case(Case& given) {
  if (!(std::cin >> given.name >> given.equation)) return false;
  given.arguments = read_dense();
  for (auto count = read<int>(); count > 0; --count) {
    given.kinds.push_back(read<std::string>());
    given.inputs.push_back(read_dense());
  }
  for (std::vector<Dense>* list : {&given.results, &given.gradients}) {
    for (auto count = read<int>(); count > 0; --count) list->push_back(read_dense());
  }
  given.dy = read_dense();
  return true;
}

using Arrays = std::vector<Array>;

bool is_dry = false;

// Y is the result's element type, or detail::Types of several. Every extent of 1 counts as static.
template <class Y, class... X, class Op>
Arrays run(const Op& op, const Arrays& in) {
  using Results = std::conditional_t<Element<Y>, detail::Types<Y>, Y>;
  const detail::OpInfo& info =
      is_dry ? detail::InfoFor<Op, Dry, Results, X...>::value : detail::InfoFor<Op, Cpu, Results, X...>::value;
  const Array* given[detail::max_operands];
  detail::UnitDims units = 0;
  for (std::size_t k = 0; k < sizeof...(X); ++k) {
    given[k] = k < in.size() && in[k] ? &in[k] : &detail::absent_array;
    if (*given[k]) units |= detail::UnitDims{unit_dims(in[k]->layout)} << (8 * k);
  }
  detail::TensorImpl* second = nullptr;
  Arrays results{Array(run_op(info, &op, given, units, site.where, &second))};
  if (second != nullptr) results.emplace_back(second);
  return results;
}

template <template <int> class Op, class Y>
Arrays run_along(int dim, const Arrays& in) {
  if (dim < 2) return dim == 0 ? run<Y, double>(Op<0>{}, in) : run<Y, double>(Op<1>{}, in);
  return dim == in[0]->layout.dims - 1 ? run<Y, double>(Op<-1>{}, in) : run<Y, double>(Op<2>{}, in);
}

Arrays run_einsum(const Case& c, const Arrays& in) {
  std::vector<int> dims;
  for (const Array& x : in) dims.push_back(x->layout.dims);
  const int count = static_cast<int>(in.size());
  const detail::ParsedEquation equation(c.equation.c_str(), dims.data(), count);
  if (!equation.is_valid()) throw Error("the equation was not understood");
  Arrays product{in[0]};
  for (int k = count > 1 ? 1 : 0; k < count; ++k) {
    product = run<double, double, double>(detail::Einsum::step(equation, k, count),
                                          {product[0], k > 0 ? item(in, k) : Array()});
  }
  return product;
}

Arrays run_permute(const Case& c, const Arrays& in) {
  detail::Permute op{in[0]->layout.dims, {}};
  for (int d = 0; d < op.count; ++d) op.order[d] = static_cast<int>(c.whole(d));
  return run<double, double>(op, in);
}

Arrays run_stack(const Case& c, const Arrays& in) {
  Arrays parts;
  for (const Array& x : in) {
    parts.push_back(c.dim() == 0 ? run<double, double>(op::unsqueeze<0>{}, {x})[0]
                                 : (c.dim() == 1 ? run<double, double>(op::unsqueeze<1>{}, {x})
                                                 : run<double, double>(op::unsqueeze<-1>{}, {x}))[0]);
  }
  using F = double;
  return run<F, F, F, F, F, F, F>(detail::ConcatOp{c.dim()}, parts);
}

Arrays run_where(const Case& c, const Arrays& in) {
  if (!in[1] && !in[2]) return run<double, Index>(op::where_scalars<double>{c.inputs[1][0], c.inputs[2][0]}, in);
  return run<double, Index, double, double>(op::where{c.scalar(1) + c.scalar(2), 0, !in[1]},
                                            in[1] ? in : Arrays{in[0], in[2]});
}

// The kernel, stride, padding and dilation along each dimension, and then ceil_mode.
detail::Window window_of(const Case& c, int dims) {
  detail::Window window{dims, true, {}, c.whole(Index{4} * dims) == 1};
  for (Index d = 0; d < dims; ++d) {
    window.slide[2 - dims + d] = {c.whole(d), c.whole(dims + d), c.whole(Index{2} * dims + d),
                                  c.whole(Index{3} * dims + d)};
  }
  return window;
}

using Call = Arrays (*)(const Case&, const Arrays&);

// The elementwise functions have code of their own for float.
template <class Op>
Arrays unary(const Case& /*given*/, const Arrays& in) {
  return in[0]->layout.dtype == DType::f32 ? run<float, float>(Op{}, in) : run<double, double>(Op{}, in);
}
template <class Op, class Y = double>
Arrays binary(const Case& c, const Arrays& in) {
  Op op{};
  op.scalar = c.scalar(0) + c.scalar(1);
  return run<Y, double, double>(op, in);
}

const std::map<std::string, Call>& calls() {
  using F = double;
  using Flag = std::int32_t;
  using C = const Case&;
  using In = const Arrays&;
  using namespace detail;  // NOLINT(google-build-using-namespace)
  // clang-format off
  static const std::map<std::string, Call> all{
      {"rsqrt", unary<op::rsqrt>}, {"sin", unary<op::sin>}, {"cos", unary<op::cos>}, {"erf", unary<op::erf>},
      {"log1p", unary<op::log1p>}, {"floor", unary<op::floor>}, {"round", unary<op::round>},
      {"pow", binary<op::pow>}, {"maximum", binary<op::maximum>}, {"minimum", binary<op::minimum>},
      {"logical_and", binary<op::logical_and, Flag>}, {"logical_or", binary<op::logical_or, Flag>},
      {"logical_xor", binary<op::logical_xor, Flag>},
      {"logical_not", [](C, In in) { return run<Flag, F>(op::logical_not{}, in); }},
      {"isfinite", [](C, In in) { return run<Flag, F>(op::isfinite{}, in); }},
      {"softplus", [](C c, In in) { return run<F, F>(op::softplus{c.number(0), c.number(1)}, in); }},
      {"clamp", [](C c, In in) { return run<F, F, F, F>(op::clamp{{c.scalar(1), c.scalar(2)}}, in); }},
      {"where", run_where},
      {"one_hot", [](C c, In in) { return run<Index, Index>(op::one_hot<>{c.whole(0)}, in); }},
      {"tril", [](C c, In in) { return run<F, F>(op::tril{{c.whole(0)}}, in); }},
      {"triu", [](C c, In in) { return run<F, F>(op::triu{{c.whole(0)}}, in); }},
      {"log_softmax", [](C c, In in) { return run_along<op::log_softmax, F>(c.dim(), in); }},
      {"argmin", [](C c, In in) { return run_along<op::argmin, Index>(c.dim(), in); }},
      {"logsumexp", [](C c, In in) { return run<F, F>(StatisticOp<LogSumExpOf>{c.dim()}, in); }},
      {"var", [](C c, In in) { return run<F, F>(StatisticOp<VarianceOf>{c.dim(), c.number(1)}, in); }},
      {"norm", [](C c, In in) { return run<F, F>(StatisticOp<NormOf>{c.dim(), c.number(1)}, in); }},
      {"any", [](C c, In in) { return run<Flag, F>(AnyOrAll<Reduction::max>{c.dim()}, in); }},
      {"all", [](C c, In in) { return run<Flag, F>(AnyOrAll<Reduction::min>{c.dim()}, in); }},
      {"cumsum", [](C c, In in) { return run<F, F>(Cumsum{c.dim()}, in); }},
      {"sort", [](C c, In in) { return run<Types<F, Index>, F>(Sort{c.dim(), SortOrder(c.whole(1))}, in); }},
      {"cross_entropy", [](C c, In in) { return run<F, F, Index>(CrossEntropyOp<LossReduction::none>{{c.number(0), c.whole(1)}}, in); }},
      {"index_select", [](C c, In in) { return run<F, F, Index>(Gather<true>{{c.dim()}}, in); }},
      {"gather", [](C c, In in) { return run<F, F, Index>(Gather<false>{{c.dim()}}, in); }},
      {"index_add", [](C c, In in) { return run<F, F, Index, F>(ScatterAdd<true>{{c.dim()}}, in); }},
      {"scatter_add", [](C c, In in) { return run<F, F, Index, F>(ScatterAdd<false>{{c.dim()}}, in); }},
      {"slice_scatter", [](C c, In in) { return run<F, F, F>(SliceScatter{c.dim(), c.whole(1)}, in); }},
      {"permute", run_permute},
      {"expand", [](C c, In in) { return run<F, F>(Expand{support::extents_of(c.results[0].shape)}, in); }},
      {"stack", run_stack},
      {"pad", [](C c, In in) { return run<F, F>(Pad{{c.dim(), c.number(3)}, true, c.whole(1), c.whole(2), PadMode(c.whole(4))}, in); }},
      {"flip", [](C c, In in) { return run<F, F>(Flip{{c.dim()}}, in); }},
      {"repeat_interleave", [](C c, In in) { return run<F, F>(RepeatInterleave{{c.dim()}, true, c.whole(1)}, in); }},
      {"einsum", run_einsum},
      {"conv1d", [](C c, In in) { return run<F, F, F, F>(Conv<1>{window_of(c, 1), c.whole(5)}, in); }},
      {"conv2d", [](C c, In in) { return run<F, F, F, F>(Conv<2>{window_of(c, 2), c.whole(9)}, in); }},
      {"max_pool1d", [](C c, In in) { return run<F, F>(Pooling<true>{window_of(c, 1)}, in); }},
      {"max_pool2d", [](C c, In in) { return run<F, F>(Pooling<true>{window_of(c, 2)}, in); }},
      {"avg_pool1d", [](C c, In in) { return run<F, F>(Pooling<false>{window_of(c, 1), c.whole(5) == 1}, in); }},
      {"avg_pool2d", [](C c, In in) { return run<F, F>(Pooling<false>{window_of(c, 2), c.whole(9) == 1}, in); }},
  };
  // clang-format on
  return all;
}

template <class T>
Values whole_of(const Array& x) {
  using Backend = detail::Backend<Cpu>;
  const detail::Combine combines[] = {Backend::combine<T, Reduction::sum>, Backend::combine<T, Reduction::max>,
                                      Backend::combine<T, Reduction::min>};
  const std::vector<T> whole = detail::whole_vector<T>(x, combines[int(reduction_of(x->layout))], site);
  return {whole.begin(), whole.end()};
}

// Appends the values to `seen`.
bool agrees(const Array& x, const Dense& expected, Values& seen) {
  const DType type = x->layout.dtype;
  const Values got = type == DType::f64   ? whole_of<double>(x)
                     : type == DType::f32 ? whole_of<float>(x)
                     : type == DType::i64 ? whole_of<Index>(x)
                                          : whole_of<std::int32_t>(x);
  seen.insert(seen.end(), got.begin(), got.end());
  bool is_close = shape_of(x->layout) == expected.shape;
  for (std::size_t i = 0; i < got.size() && is_close; ++i) {
    const double want = expected.values[i];
    const double limit = (type == DType::f32 ? 1e-5 : 1e-9) * (std::abs(want) + 0.1);
    is_close = got[i] == want || (std::isnan(got[i]) && std::isnan(want)) ||
               (std::isfinite(want) && std::abs(got[i] - want) <= limit);
  }
  return is_close;
}

struct Outcome {
  Index splits = 0;
  std::string problem;
  // Of each split: the result's layout, and the traffic forward and backward.
  std::string record;
  // The results and gradients of the first split in reproducible mode.
  Values first;
};

// A digit for each axis of each input: Replicate, Partial, or a dimension. Two that split one dimension also have an
// order.
Layout placed(Layout layout, Index& choice) {
  for (int a = 0; a < layout.axes; ++a) {
    const int digit = static_cast<int>(choice % (layout.dims + 2));
    choice /= layout.dims + 2;
    if (digit > 0) layout.placement[a] = digit == 1 ? detail::partial(Reduction::sum) : detail::shard(digit - 2);
  }
  if (layout.axes == 2 && layout.placement[0].is_shard() && layout.placement[0] == layout.placement[1]) {
    layout.placement[choice % 2].order = 1;
  }
  return layout;
}

// Returns false once `choice` is past the last.
template <class D, class Real>
bool try_split(const detail::DeviceMesh& mesh, const Case& c, Index choice, Outcome& outcome) {
  const bool is_replicated = choice == 0;
  Arrays in(c.inputs.size());
  std::string layouts;
  for (std::size_t k = 0; k < in.size(); ++k) {
    if (c.kinds[k] == "scalar") continue;
    const DType type = c.kinds[k] == "real" ? detail::dtype_of<Real> : DType::i64;
    const Layout layout =
        mesh.rank().as_held(placed(with_shape(mesh.grid().layout, type, extents_of(c.inputs[k].shape)), choice));
    in[k] = array_from(mesh, layout, c.inputs[k]);
    if (c.kinds[k] == "real") detail::autograd::track<D, Real>(in[k], site);
    layouts += " " + describe(layout, mesh.names());
  }
  if (choice > 0 && mesh.grid().layout.axes == 1) return false;
  const auto fail = [&](const std::string& what) {
    if (outcome.problem.empty()) outcome.problem = detail::join({what, " on ", mesh.describe(), ", of", layouts});
  };
  const auto measured = [&](const auto& action) {
    const Index before = mesh.rank().traffic().bytes_received;
    action();
    outcome.record += detail::join({" ", mesh.rank().traffic().bytes_received - before});
  };
  Arrays results;
  try {
    measured([&] { results = calls().at(c.name)(c, in); });
  } catch (const Error& error) {
    const std::string text = error.what();
    if (is_replicated) fail(text.substr(0, text.find('\n')));
    return true;
  }
  ++outcome.splits;
  outcome.record += describe(results[0]->layout, mesh.names());
  Values seen;
  for (std::size_t r = 0; r < results.size() && !is_dry; ++r) {
    if (!agrees(results[r], c.results.at(r), seen)) fail("the result differs");
  }
  if (!c.gradients.empty() && shape_of(results[0]->layout) == c.dy.shape) {
    const Array dy = array_from(mesh, mesh.rank().as_held(detail::dual_of(results[0]->layout)), c.dy);
    measured([&] { detail::run_backward<D, Real>(results[0], &dy, site, nullptr); });
    for (std::size_t k = 0, next = 0; k < in.size() && !is_dry; ++k) {
      if (c.kinds[k] == "real" && !agrees(detail::autograd::gradient_of(in[k], site), c.gradients.at(next++), seen)) {
        fail(detail::join({"gradient ", Index(k), " differs"}));
      }
    }
  }
  if (mesh.rank().reproducible() == nullptr) return true;
  if (outcome.splits == 1) outcome.first = seen;
  if (!same_bits(seen, outcome.first)) fail("the bits differ in reproducible mode");
  return true;
}

template <class M>
void try_splits(const M& mesh, const std::vector<Case>& cases, std::vector<Outcome>& outcomes) {
  using D = typename M::device_type;
  const detail::DeviceMesh& ranks = device_mesh_of(mesh);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const Case& c = cases[i];
    Outcome ignored;
    Outcome& outcome = mesh.rank() == mesh.size() - 1 ? outcomes[i] : ignored;
    const auto attempt = c.equation == "float" ? try_split<D, float> : try_split<D, double>;
    if (ranks.grid().layout.axes == 1) {
      for (Index choice = 0; attempt(ranks, c, choice, outcome);) ++choice;
      continue;
    }
    // Most placements of several inputs are refused.
    const Index draws = c.inputs.size() == 1 ? 4 : 300;
    for (Index n = 0; n < draws; ++n) attempt(ranks, c, reference::scrambled(Index(i), n, Index{1} << 31), outcome);
  }
}

}  // namespace

int main() try {
  std::vector<Case> cases(1);
  while (read_case(cases.back())) cases.emplace_back();
  cases.pop_back();
  std::vector<Outcome> outcomes(cases.size()), dry(cases.size());
  const auto body = [&](const auto& mesh) { try_splits(mesh, cases, outcomes); };
  for (const Index ranks : {1, 2, 3, 5}) launch<Line>({ranks}, body);
  on_mesh_and_view<Plane>({2, 2}, body);
  for (Outcome& outcome : outcomes) outcome.record.clear();
  launch<Plane>({2, 3}, body);
  std::vector<Outcome> reproduced(cases.size());
  const auto reproduce = [&](const auto& mesh) { try_splits(mesh, cases, reproduced); };
  for (const Index ranks : {1, 3}) launch<Line>({ranks}, reproduce, {.reproducible = true});
  launch<Plane>({2, 2}, reproduce, {.reproducible = true});
  is_dry = true;
  dry_run<Mesh<Dry, dp, tp>>({2, 3}, 5, [&](const auto& mesh) { try_splits(mesh, cases, dry); });
  for (std::size_t i = 0; i < cases.size(); ++i) {
    if (outcomes[i].problem.empty() && outcomes[i].record != dry[i].record) outcomes[i].problem = "a dry run differs";
    if (outcomes[i].problem.empty()) outcomes[i].problem = reproduced[i].problem;
    std::cout << outcomes[i].splits << ' ' << outcomes[i].problem << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Redistributes between every pair of layouts, below the typed front so that no pair needs compiling.
#include <algorithm>
#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "support/oracle.hpp"
#include "support/ranks.hpp"
#include "support/splits.hpp"

namespace {

using namespace typeshard;
using oracle::Numbers;
using oracle::Spots;
// The bytes of some elements.
using Values = std::vector<std::uint8_t>;

detail::Packed packed(const Spots& spots) {
  detail::Layout layout;
  for (const oracle::Spot& spot : spots) {
    detail::Placement& placement = layout.placement[layout.axes++];
    if (spot.kind == 'S') placement = detail::shard(spot.dim, spot.depth);
    if (spot.kind == '+') placement = detail::partial(detail::Reduction::sum);
    if (spot.kind == '>') placement = detail::partial(detail::Reduction::max);
    if (spot.kind == '<') placement = detail::partial(detail::Reduction::min);
  }
  return detail::pack_placements(layout);
}

char pending_kind(const Spots& spots) {
  const auto found =
      std::find_if(spots.begin(), spots.end(), [](const oracle::Spot& spot) { return spot.is_partial(); });
  return found == spots.end() ? '\0' : found->kind;
}

// An element type, as the numbers that it is made of. Only those that have `combines` can be Partial.
struct Type {
  detail::DType dtype;
  void (*append)(Values& bytes, std::int32_t number);
  Index numbers = 1;
  detail::Combine combines[3] = {};
};

template <class Number>
void append_as(Values& bytes, std::int32_t number) {
  const auto value = static_cast<Number>(number);
  bytes.resize(bytes.size() + sizeof value);
  std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
}

template <class T, detail::Reduction Op>
constexpr detail::Combine combine = detail::Backend<support::Device>::combine<T, Op>;

template <class T>
constexpr Type ordered{
    detail::dtype_of<T>,
    append_as<T>,
    1,
    {combine<T, detail::Reduction::sum>, combine<T, detail::Reduction::max>, combine<T, detail::Reduction::min>}};
template <class T, class Number = T>
constexpr Type summed{
    detail::dtype_of<T>, append_as<Number>, std::same_as<T, Number> ? 1 : 2, {combine<T, detail::Reduction::sum>}};
template <std::size_t Size>
constexpr Type opaque{detail::dtype_of<detail::Opaque<Size>>, append_as<std::uint8_t>, Size};

// Successive sources have the next of those types that all their Partial placements allow.
const Type& type_for(std::size_t turn, char from_partial, char to_partial) {
  static constexpr Type types[] = {ordered<std::int32_t>,
                                   ordered<std::int16_t>,
                                   summed<std::complex<double>, double>,
                                   summed<std::int8_t>,
                                   summed<std::complex<float>, float>,
                                   opaque<3>,
                                   opaque<12>,
                                   opaque<24>,
                                   opaque<100>};
  if (from_partial == 0 && to_partial == 0) return types[turn % 9];
  const auto is_sum = [](char kind) { return kind == 0 || kind == '+'; };
  return types[turn % (is_sum(from_partial) && is_sum(to_partial) ? 5 : 2)];
}

detail::Combine combine_for(const Spots& spots, const Type& type) {
  return type.combines[pending_kind(spots) == '>' ? 1 : (pending_kind(spots) == '<' ? 2 : 0)];
}

// Of mixed signs, and not proportional between terms.
std::int32_t term(Index position, Index number) {
  return static_cast<std::int32_t>((position * 37 + 11) * (number * number * 5 + 3) % 1009 - 500);
}

// One rank's view of a tensor of one shape on one mesh.
class Subject {
 public:
  Subject(const detail::DeviceMesh& mesh, const Numbers& shape) : mesh_(mesh), shape_(shape) {
    const detail::Layout& grid = mesh.grid().layout;
    sizes_.assign(grid.size, grid.size + grid.axes);
    for (const Index extent : shape) extents_.at[extents_.dims++] = extent;
  }

  Type type = ordered<std::int32_t>;

  const detail::DeviceMesh& mesh() const { return mesh_; }
  std::vector<Spots> layouts(char partial) const {
    return oracle::all_layouts(extents_.dims, static_cast<int>(sizes_.size()), partial);
  }
  Numbers held(const Spots& spots) const { return oracle::held(shape_, sizes_, spots, mesh_.index(), rules_); }

  detail::Array make(const Spots& spots) const {
    const Numbers at = oracle::coordinates(sizes_, mesh_.index());
    Index number = 0;
    for (std::size_t a = 0; a < spots.size(); ++a) number = spots[a].is_partial() ? number * sizes_[a] + at[a] : number;
    Values values;
    for (const Index position : numbers_at(held(spots))) type.append(values, term(position, number));
    const auto fill = [](const void* source, const detail::Box& /*box*/, std::byte* host) {
      const Values& own = *static_cast<const Values*>(source);
      std::copy(own.begin(), own.end(), reinterpret_cast<std::uint8_t*>(host));
    };
    return detail::make_filled({mesh_, type.dtype, extents_, packed(spots)}, {fill, &values}, site());
  }

  // The values at `positions` of a tensor that `make` made with these placements.
  Values expected(const Spots& made, const Numbers& positions) const {
    Index terms = 1;
    for (std::size_t a = 0; a < made.size(); ++a) terms *= made[a].is_partial() ? sizes_[a] : 1;
    const char kind = pending_kind(made);
    Values values;
    for (const Index position : numbers_at(positions)) {
      std::int32_t total = term(position, 0);
      for (Index number = 1; number < terms; ++number) {
        const std::int32_t next = term(position, number);
        total = kind == '+' ? total + next : (kind == '>' ? std::max(total, next) : std::min(total, next));
      }
      type.append(values, total);
    }
    return values;
  }

  // Pending axes are reduced first, since any terms with the right total will do.
  Values read(const detail::Array& x, const Spots& spots) const {
    Spots settled = spots;
    for (oracle::Spot& spot : settled) spot.kind = spot.is_partial() ? 'R' : spot.kind;
    const detail::Array y = detail::move_now(x, nullptr, packed(settled), combine_for(spots, type), site());
    Values values(detail::to_size(y->bytes()));
    y->rank().queue().download(y->data, reinterpret_cast<std::byte*>(values.data()), y->bytes());
    return values;
  }

  static detail::CallSite site() { return {"a test", detail::SourceLocation{}}; }

 private:
  Numbers numbers_at(const Numbers& positions) const {
    Numbers all;
    for (const Index position : positions) {
      for (Index i = 0; i < type.numbers; ++i) all.push_back(position * type.numbers + i);
    }
    return all;
  }

  const detail::DeviceMesh& mesh_;
  Numbers shape_;
  Numbers sizes_;
  oracle::Rules rules_ = support::rules_of(mesh_.grid().layout);
  detail::Extents extents_;
};

// Returns what went wrong, if anything did.
std::string try_pair(const Subject& source, const detail::Array& x, const Spots& from, const Subject& target,
                     const Spots& to) {
  const Traffic before = source.mesh().rank().traffic();
  const detail::Array y =
      detail::move_now(x, &target.mesh(), packed(to), combine_for(from, source.type), Subject::site());
  const Traffic after = source.mesh().rank().traffic();
  const Index bytes = after.bytes_received - before.bytes_received;
  const Index collectives = after.collectives - before.collectives;

  const Numbers needed = target.held(to);
  const bool is_pending = pending_kind(from) != 0 || pending_kind(to) != 0;
  std::string wrong;
  if (target.read(y, to) != source.expected(from, needed)) wrong += "values ";
  if (!is_pending && bytes != x->element_size() * oracle::missing(needed, source.held(from))) wrong += "bytes ";
  if (collectives > (pending_kind(from) != 0 ? 2 : 1)) wrong += "rounds ";
  if (&source.mesh() == &target.mesh()) {
    const Plan plan(x->layout, y->layout, {});
    if (plan.bytes_received(source.mesh().index()) != bytes || plan.collectives() != collectives) wrong += "plan ";
  }
  return wrong.empty()
             ? wrong
             : wrong + "of " + name_of(x->layout.dtype) + " " + oracle::name(from) + "-> " + oracle::name(to) + "\n";
}

// Every pair, or every `stride`-th where there are very many.
void try_pairs(Subject source, char from_partial, Subject target, char to_partial, std::size_t stride = 1) {
  const std::vector<Spots> targets = target.layouts(to_partial);
#ifdef TYPESHARD_TEST_CUDA
  // A pair takes GPUs, real or pretend, milliseconds. A stride with no factor in common still reaches every target.
  stride = std::max(stride, source.layouts(from_partial).size() * targets.size() / 300);
  while (std::gcd(stride, targets.size()) > 1) ++stride;
#endif
  std::string wrong;
  std::size_t pair = 0;
  for (const Spots& from : source.layouts(from_partial)) {
    source.type = target.type = type_for(pair / targets.size(), from_partial, to_partial);
    const detail::Array x = source.make(from);
    for (const Spots& to : targets) {
      if (pair++ % stride == 0) wrong += try_pair(source, x, from, target, to);
    }
  }
  CHECK(pair > 0);
  CHECK(wrong.substr(0, 400) == "");
}

template <class M>
void try_mesh(const support::Sizes& sizes, const Numbers& shape, char from_partial = 0, char to_partial = 0,
              std::size_t stride = 1) {
  support::on_mesh<M>(sizes, [&](const M& mesh) {
    const Subject subject(device_mesh_of(mesh), shape);
    try_pairs(subject, from_partial, subject, to_partial, stride);
  });
}

struct outer : Axis<"outer"> {};
struct inner : Axis<"inner"> {};

}  // namespace

TEST_CASE("the oracle splits as the documentation says") {
  CHECK(oracle::held({5}, {4}, {{'S'}}, 2) == Numbers{4});
  CHECK(oracle::held({5}, {4}, {{'S'}}, 3).empty());
  CHECK(oracle::held({5}, {2, 2}, {{'S', 0, 0}, {'S', 0, 1}}, 1) == Numbers{2});
  CHECK(oracle::held({5}, {2, 2}, {{'S', 0, 1}, {'S', 0, 0}}, 1) == Numbers{3});
  CHECK(oracle::held({10}, {4}, {{'S'}}, 2, {{'b', {1}}}) == Numbers{6, 7});
  CHECK(oracle::held({7}, {3}, {{'S'}}, 2, {{'b', {2}}}) == Numbers{6});
  CHECK(oracle::held({10}, {4}, {{'S'}}, 2, {{'s', {5, 0, 2, 3}}}) == Numbers{5, 6});
  CHECK(oracle::held({7}, {4}, {{'S'}}, 3, {{'s', {5, 0, 2, 3}}}) == Numbers{4, 5, 6});
  CHECK(oracle::all_layouts(2, 2).size() == 11);
  CHECK(oracle::all_layouts(3, 3).size() == 106);
}

TEST_CASE("every pair of layouts gives the right values and the least bytes") {
  for (const Numbers& shape : {Numbers{5, 7}, Numbers{3, 4, 5}}) {
    for (const Index ranks : {1, 2, 3, 4, 8}) try_mesh<support::Line>({ranks}, shape);
    for (const support::Sizes& sizes : {support::Sizes{2, 2}, {1, 3}, {2, 1}, {3, 2}, {2, 4}})
      try_mesh<support::Plane>(sizes, shape);
    try_mesh<support::Cube>({2, 2, 2}, shape);
  }
  try_mesh<support::Cube>({2, 1, 2}, {5, 7});
  try_mesh<support::Cube>({2, 3, 2}, {5, 7});
}

TEST_CASE("every pair of layouts with pending sums gives the right values, at the bytes that its plan states") {
  for (const Numbers& shape : {Numbers{5, 7}, Numbers{3, 4, 5}}) {
    for (const Index ranks : {1, 2, 3, 4}) try_mesh<support::Line>({ranks}, shape, '+', '+');
    for (const support::Sizes& sizes : {support::Sizes{2, 2}, {3, 2}}) try_mesh<support::Plane>(sizes, shape, '+', '+');
  }
  try_mesh<support::Cube>({2, 2, 2}, {5, 7}, '+', '+');
}

TEST_CASE("pending maxima and minima are reduced, kept, or turned into another kind") {
  for (const char from : {'>', '<', '+'}) {
    for (const char to : {'>', '<', '+'}) try_mesh<support::Plane>({2, 2}, {3, 1}, from, to);
  }
}

TEST_CASE("tensors of no dimensions, of no elements and of six dimensions are redistributed") {
  for (const Numbers& shape : {Numbers{}, Numbers{0}, Numbers{3, 0}, Numbers{1}}) {
    try_mesh<support::Line>({3}, shape, '+', '+');
    try_mesh<support::Plane>({2, 2}, shape, '+', '>');
  }
  try_mesh<support::Plane>({2, 2}, {2, 1, 3, 2, 1, 3}, '+', 0, 7);
}

TEST_CASE("elements that are larger than a transport's buffers are redistributed") {
  support::on_mesh<support::Line>({3}, [](const support::Line& mesh) {
    Subject subject(device_mesh_of(mesh), {2, 2});
    subject.type = opaque<300001>;
    const detail::Array x = subject.make({{'S', 0}});
    CHECK(try_pair(subject, x, {{'S', 0}}, subject, {{'S', 1}}) + try_pair(subject, x, {{'S', 0}}, subject, {{'R'}}) ==
          "");
  });
}

TEST_CASE("a mesh of five axes is redistributed over") {
  using Five = Mesh<support::Device, support::dp, support::cp, support::tp, outer, inner>;
  try_mesh<Five>({2, 2, 2, 2, 2}, {5, 7}, '+', '+', 49999);
}

TEST_CASE("tensors move between any layouts on two views of the same ranks, at the least bytes") {
  for (const support::Sizes& sizes : {support::Sizes{2, 2}, {2, 3}}) {
    support::on_mesh<support::Plane>(sizes, [&](const support::Plane& mesh) {
      const Numbers shape{5, 7};
      const Subject plane(device_mesh_of(mesh), shape);
      const Subject views[] = {{device_mesh_of(refactor<outer>(mesh, {mesh.size()})), shape},
                               {device_mesh_of(refactor<outer, inner>(mesh, {sizes[1], sizes[0]})), shape},
                               {device_mesh_of(submesh<support::tp, support::dp>(mesh)), shape},
                               {device_mesh_of(submesh<support::dp>(mesh)), shape}};
      for (const Subject& view : views) {
        try_pairs(plane, '+', view, '+');
        try_pairs(view, '+', plane, '+');
      }
    });
  }
}

TEST_CASE("a group of more than 64 ranks exchanges in circles") {
  support::on_mesh<support::Plane>({6, 12}, [](const support::Plane& mesh) {
    for (const Index length : {72, 101}) {
      const Subject plane(device_mesh_of(mesh), {length});
      const Subject view(device_mesh_of(refactor<outer, inner>(mesh, {18, 4})), {length});
      const Spots rows{{'S', 0, 0}, {'S', 0, 1}};
      const detail::Array x = plane.make(rows);
      CHECK(try_pair(plane, x, rows, plane, {{'S', 0, 1}, {'S', 0, 0}}) == "");
      CHECK(try_pair(plane, x, rows, view, {{'S'}, {'R'}}) == "");
    }
  });
}

TEST_CASE("every pair of layouts holds under every splitting rule, on one view and between two") {
  for (const support::Sizes& sizes : {support::Sizes{1, 4}, {2, 2}, {3, 2}}) {
    support::on_mesh<support::Plane>(sizes, [&](const support::Plane& mesh) {
      const Numbers shape{5, 7};
      // A pair takes GPUs milliseconds, so they get one rule on each mesh.
      const bool is_sampled = !std::same_as<support::Device, Cpu>;
      for (Index choice = is_sampled ? sizes[0] - 1 : 0; choice < (is_sampled ? sizes[0] : 5); ++choice) {
        const support::Plane split = support::split_view(mesh, choice);
        const Subject view(device_mesh_of(split), shape);
        const Subject others[] = {{device_mesh_of(mesh), shape},
                                  {device_mesh_of(support::split_view(mesh, choice + 1)), shape},
                                  {device_mesh_of(submesh<support::tp>(split)), shape}};
        try_pairs(view, '+', view, '+');
        for (const Subject& other : others) {
          try_pairs(view, '+', other, '+', 5);
          try_pairs(other, 0, view, 0);
        }
      }
    });
  }
}

TEST_CASE("circles among more than 64 ranks pass over empty pieces") {
  support::on_mesh<support::Plane>({6, 12}, [](const support::Plane& mesh) {
    const Subject plane(device_mesh_of(mesh), {101});
    const Spots rows{{'S', 0, 0}, {'S', 0, 1}};
    for (const Index choice : {0, 1, 4}) {
      const Subject view(device_mesh_of(support::split_view(mesh, choice)), {101});
      CHECK(try_pair(view, view.make(rows), rows, view, {{'S', 0, 1}, {'S', 0, 0}}) == "");
      CHECK(try_pair(view, view.make(rows), rows, plane, rows) == "");
      CHECK(try_pair(plane, plane.make(rows), rows, view, rows) == "");
    }
  });
}

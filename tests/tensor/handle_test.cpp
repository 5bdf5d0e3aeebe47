// Shapes, views and tensors as values: what converts, what is shared, and what is refused at run time.
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <new>
#include <sstream>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using support::error_of;
using support::mentions;
using Floats = std::vector<float>;

struct dp : Axis<"dp", 2> {};
struct tp : Axis<"tp", 2> {};
struct flex : Axis<"flex"> {};
using Line = Mesh<Cpu, tp>;
using Grid = Mesh<Cpu, dp, tp>;
using Open = Mesh<Cpu, flex>;

template <Index N, class P = Shard<0>>
using Vector = Tensor<float, Shape<N>, Line, P>;

constexpr auto position = [](Index i) { return static_cast<float>(i); };

static_assert(Shape<64, dyn, 1024>{16} == Shape<64, dyn, 1024>{64, 16, 1024});
static_assert(Shape<64, dyn, 1024>{16}.extent<1>() == 16 && Shape<>{}.size() == 1);
static_assert(std::same_as<decltype(Shape<4, dyn>{2}.extent<0>()), Global<4>>);
static_assert(std::same_as<decltype(LocalShape<4, dyn>{2}.extent<1>()), Local<dyn>>);
static_assert(!std::is_constructible_v<Shape<4>, LocalShape<4>> && !std::is_constructible_v<LocalShape<4>, Shape<4>>);
static_assert(std::is_convertible_v<Shape<4>, Shape<dyn>> && !std::is_convertible_v<Shape<dyn>, Shape<4>>);
static_assert(!std::is_constructible_v<Local<4>, Global<4>> && !std::is_constructible_v<Global<dyn>, Local<dyn>>);
static_assert(!std::is_convertible_v<Local<4>, Index> && !std::is_convertible_v<Index, Local<dyn>>);
static_assert(std::same_as<decltype(Local<4>{} * 2), Index> && std::same_as<decltype(Global<4>{} + Local<2>{}), Index>);

static_assert(std::is_convertible_v<Vector<4>, Vector<dyn>> && !std::is_convertible_v<Vector<dyn>, Vector<4>>);
static_assert(std::is_constructible_v<Vector<4>, Vector<dyn>> && !std::is_constructible_v<Vector<4>, Vector<6>>);
static_assert(!std::is_constructible_v<Vector<4, Replicate>, Vector<4>> &&
              !std::is_assignable_v<Vector<4>&, Vector<4, Replicate>>);
static_assert(std::is_convertible_v<Vector<4>, Vector<4, On<tp, Shard<0, 3>>>>);
static_assert(std::same_as<TensorOn<float, Shape<4>, Grid>, Tensor<float, Shape<4>, Grid, Replicate, Replicate>>);

static_assert(std::same_as<Vector<4>::local_shape_type, LocalShape<2>> &&
              std::same_as<Vector<5>::local_shape_type, LocalShape<dyn>>);
static_assert(
    std::same_as<Tensor<float, Shape<6, 8, 3>, Grid, Shard<1>, Shard<1>>::local_shape_type, LocalShape<6, 2, 3>>);
static_assert(std::same_as<Tensor<float, Shape<6>, Grid, Shard<0>, Shard<0>>::local_shape_type, LocalShape<dyn>>);
static_assert(std::same_as<Tensor<float, Shape<6, 4>, Open, Shard<0>>::local_shape_type, LocalShape<dyn, 4>>);

// Rules can be asked without failing.
static_assert(allowed<op::declare<Shard<0>>, Line, Shape<4>> && !allowed<op::declare<Shard<1>>, Line, Shape<4>>);
static_assert(!allowed<op::declare<Partial<Sum>, Partial<Max>>, Grid, Shape<4>> &&
              !allowed<op::mesh, Mesh<Cpu, tp, tp>>);
static_assert(!allowed<op::redistribute<dp, Replicate>, Vector<4>> && !allowed<op::launch, Open>);
static_assert(allowed<op::from_local<Shard<0>>, Line, Shape<5>, View<float, LocalShape<2>>>);
static_assert(!allowed<op::from_local<Shard<0>>, Line, Shape<5>, View<float, LocalShape<4>>>);

// Counts what a rank takes and returns, and refuses more than its limit.
struct Metered : Allocator {
  void* allocate(std::size_t bytes) override {
    if (live + bytes > 1000) return nullptr;
    live += bytes;
    return ::operator new(bytes, std::align_val_t{64});
  }
  void deallocate(void* data, std::size_t bytes) noexcept override {
    live -= bytes;
    ::operator delete(data, std::align_val_t{64});
  }
  std::size_t live = 0;
};

}  // namespace

TEST_CASE("sizes that are negative, contradict the type or overflow are errors at the caller's line") {
  const Index minus_one = -1;
  const std::string negative = error_of([&] { static_cast<void>(Shape<dyn>{minus_one}); });
  CHECK(mentions(negative, "handle_test.cpp:" + std::to_string(__LINE__ - 1)));
  CHECK(mentions(negative, "cannot be negative: given -1"));
  CHECK(mentions(error_of([] { static_cast<void>(Shape<4, dyn>{5, 2}); }), "static 4, given 5"));
  const Index huge = std::numeric_limits<Index>::max();
  CHECK(mentions(error_of([&] { static_cast<void>(Shape<dyn, dyn>{huge, huge}); }), "at most 2^58"));
  CHECK(mentions(error_of([&] { static_cast<void>(Shape<dyn, dyn, dyn>{huge, huge, 0}); }), "at most 2^58"));
  CHECK(mentions(error_of([] { static_cast<void>(Shape<4>(Shape<dyn>{5})); }), "static 4, given 5"));
}

TEST_CASE("a tensor knows its shape, its piece and where that lies") {
  launch<Open>({4}, [](const Open& mesh) {
    const auto x = tabulate<Shard<1>>(mesh, Shape<2, dyn>{5}, [](Index i, Index j) { return 10 * i + j; });
    const auto rank = static_cast<std::size_t>(mesh.rank());
    CHECK(x.mesh() == mesh);
    CHECK(x.extent<1>() == 5);
    CHECK(x.offset<1>() == std::vector<Index>{0, 2, 4, 5}[rank]);
    CHECK(x.local().extent<1>() == std::vector<Index>{2, 2, 1, 0}[rank]);
    CHECK(x.local().shape() == local_shape<Shard<1>>(mesh, x.shape()));
    CHECK(x.local().extent<1>() == local_extent<flex>(mesh, 5));
    if (rank < 3) CHECK(x.local()(1, 0) == 10 + x.offset<1>());
#ifndef NDEBUG
    CHECK(mentions(error_of([&] { x.local()(0, 4); }), "not by global indices: index 4"));
    CHECK(mentions(error_of([&] { x.local()[-1]; }), "index -1"));
#endif
    std::ostringstream text;
    text << layout_of(x) << ' ' << x.shape() << ' ' << mesh;
    CHECK(text.str() == "int64[2, 5] (flex: Shard<1>) [2, 5] (flex: 4) of ranks 0, 1, 2, 3");
    CHECK(to_vector(tabulate<Replicate>(mesh, Shape<>{}, [] { return 2.5; })) == std::vector{2.5});
  });
}

TEST_CASE("copies share storage, while clones and results are separate values") {
  launch<Line>([](const Line& mesh) {
    const auto x = tabulate<Replicate>(mesh, Shape<2>{}, position);
    const Vector<dyn, Replicate> copy = x;
    const auto cloned = clone(x);
    const auto before = redistribute<Replicate>(x);
    const auto writer = x.mutable_local();
    const auto after = redistribute<Replicate>(x);
    writer[0] = 7;
    after.mutable_local()[1] = 9;
    CHECK(to_vector(x) == Floats{7, 1});
    CHECK(to_vector(copy) == Floats{7, 1});
    CHECK(to_vector(cloned) == Floats{0, 1});
    CHECK(to_vector(before) == Floats{0, 1});
    CHECK(to_vector(after) == Floats{0, 9});
    CHECK(to_vector(Vector<2, Replicate>(copy)) == Floats{7, 1});
    CHECK(mentions(error_of([&] { static_cast<void>(Vector<3, Replicate>(copy)); }), "extent 2, other extent 3"));
  });
}

TEST_CASE("a piece of the wrong size is refused with the numbers, in the compiler's words") {
  const Floats data(64);
  const std::string whole = error_of([&] {
    launch<Line>([&](const Line& mesh) {
      from_local<Shard<1>>(mesh, Shape<2, 8, 4>{}, View{data.data(), LocalShape<2, dyn, 4>{8}});
    });
  });
  CHECK(mentions(whole, refusal<op::from_local<Shard<1>>, Line, Shape<2, 8, 4>, View<float, LocalShape<2, 8, 4>>>));
  CHECK(mentions(whole, "from_local: dimension 1, global 8, local 4, given 8\n  on rank "));
  CHECK(mentions(whole, "handle_test.cpp:"));

  // Widths 2, 3, 4 and 5 add up to 14, but the pieces of 14 are 4, 4, 4 and 2. Rank 2 is right, and must not hang.
  const std::string ragged = error_of([&] {
    launch<Open>({4}, [&](const Open& mesh) {
      to_vector(from_local<Shard<1>>(mesh, Shape<2, 14>{}, View{data.data(), LocalShape<2, dyn>{mesh.rank() + 2}}));
    });
  });
  CHECK(mentions(ragged, "global 14"));
}

TEST_CASE("an engine's own buffers are redistributed where they are, even in place") {
  launch<Line>([](const Line& mesh) {
    Floats buffer{1, 2, 3, static_cast<float>(mesh.rank())};
    const View whole{buffer.data(), LocalShape<4>{}};
    const auto out = borrow<Replicate>(mesh, Shape<4>{}, whole);
    CHECK(out.local().data() == buffer.data());
    redistribute_into(out, borrow<Partial<>>(mesh, Shape<4>{}, whole));
    CHECK(buffer == Floats{2, 4, 6, 1});

    const Floats own{static_cast<float>(mesh.rank()), 5};
    const auto constant = borrow<Shard<0>>(mesh, Shape<4>{}, View{own.data(), LocalShape<2>{}});
    const Index peak = mesh.memory().peak_bytes;
    redistribute_into(out, constant);
    CHECK(buffer == Floats{0, 5, 1, 5});
    CHECK(mesh.memory().peak_bytes == peak);
    CHECK(mentions(error_of([&] { constant.mutable_local(); }), "borrows const memory"));
    CHECK(mentions(error_of([&] { borrow<Shard<0>>(mesh, Shape<4>{}, View<float, LocalShape<2>>{nullptr, {}}); }),
                   "null pointer"));
  });
}

TEST_CASE("a local tensor has its own size on each rank, and can become a piece") {
  launch<Line>([](const Line& mesh) {
    const LocalTensor<float, LocalShape<dyn>> own(mesh, LocalShape<dyn>{2 - mesh.rank()});
    own.mutable_local()[0] = static_cast<float>(mesh.rank() + 1);
    const auto x = from_local<Shard<0>>(mesh, Shape<3>{}, own);
    own.mutable_local()[0] = -1;
    CHECK(to_vector(x) == Floats{1, 0, 2});
    CHECK(to_vector(LocalTensor(mesh, x.local())) == to_vector(to_local(x)));
    CHECK(mentions(error_of([&] { from_local<Shard<0>>(mesh, Shape<6>{}, own); }), "global 6, local 3"));
  });
}

TEST_CASE("an empty handle, or a tensor on another thread or after its launch, throws") {
  Vector<4> kept;
  CHECK(mentions(error_of([&] { kept.local(); }), "empty tensor handle"));
  launch<Line>([&](const Line& mesh) {
    auto x = tabulate<Shard<0>>(mesh, Shape<4>{}, position);
    std::thread([&] { CHECK(mentions(error_of([&] { clone(x); }), "another rank or thread")); }).join();
    if (mesh.rank() == 0) kept = std::move(x);
  });
  CHECK(kept.has_value());
  CHECK(mentions(error_of([&] { to_vector(kept); }), "after its launch ended"));
  launch<Line>([&](const Line&) { CHECK(mentions(error_of([&] { kept.local(); }), "after its launch ended")); });
}

TEST_CASE("two meshes of one type that are different groups are both named") {
  launch<Grid>([](const Grid& mesh) {
    const auto rows = zeros<float, Replicate>(submesh<tp>(mesh), Shape<2>{});
    const auto columns = zeros<float, Replicate>(refactor<tp>(submesh<dp>(mesh)), Shape<2>{});
    const std::string message = error_of([&] { redistribute_into(rows, columns); });
    CHECK(mentions(message, "the operands are on different meshes"));
    if (mesh.rank() == 0) CHECK(mentions(message, "mesh (tp: 2) of ranks 0, 1; other mesh (tp: 2) of ranks 0, 2"));
    CHECK(mentions(error_of([&] { refactor<flex>(mesh, {3}); }), "given 3, expected 4"));
  });
}

TEST_CASE("the pool serves a repeated step without the system, whatever the sizes") {
  launch<Line>([](const Line& mesh) {
    const auto step = [&] {
      for (Index n = 1; n < 3000000; n = n * 3 + 1)
        redistribute<Replicate>(zeros<float, Shard<0>>(mesh, Shape<dyn>{n}));
    };
    step();
    const Index allocations = mesh.memory().system_allocations;
    step();
    CHECK(allocations > 0);
    CHECK(mesh.memory().system_allocations == allocations);
    CHECK(mesh.memory().bytes_in_use == 0);
  });
}

TEST_CASE("an allocator replaces the pool, and running out of memory is an error that loses nothing") {
  launch<Line>([](const Line& mesh) {
    CHECK(mentions(error_of([&] { zeros<float, Replicate>(mesh, Shape<dyn>{Index{1} << 56}); }), "out of memory"));
    const auto metered = std::make_shared<Metered>();
    mesh.set_allocator(metered);
    {
      const auto x = tabulate<Shard<0>>(mesh, Shape<400>{}, position);
      CHECK(metered->live == 800);
      CHECK(mentions(error_of([&] { clone(x); }), "needed 800 bytes, with 800 in use"));
      mesh.set_allocator(nullptr);
      CHECK(to_vector(clone(x))[399] == 399);
    }
    CHECK(metered->live == 0);
  });
}

// Users' operations with `forward` and `backward`, on every device. The operations use public names only.
#include <cmath>
#include <cstdint>
#include <tuple>

#include "support/gradients.hpp"
#include "support/log_sum_exp.hpp"

namespace {

using namespace typeshard;
using namespace support;

using Value = LogSumExp::Value;

struct Times {
  TYPESHARD_KERNEL auto operator()(auto a, auto b) const { return a * b; }
};

struct Divide {
  double divisor;

  template <class V>
  TYPESHARD_KERNEL V operator()(V x) const {
    return x / static_cast<V>(divisor);
  }
};

Divide divide_by(Index count) { return {static_cast<double>(count)}; }

Dense log_sum_exp(const Denses& x) { return reference::log(reference::sum(reference::exp(x[0]), x[0].dims() - 1)); }

template <class X>
void check_log_sum_exp(const Plane& mesh, const Indices& shape, double tolerance = 1e-7) {
  const auto library = [](const X& x) { return apply_op(LogSumExp{}, x); };
  check_gradients<X>(mesh, {reference::sample(shape, 1)}, library, log_sum_exp, tolerance);
}

TEST_CASE("a user's row statistics cross ranks, on even, uneven and empty pieces") {
  on_planes_and_views([](const Plane& mesh) {
    check_log_sum_exp<Matrix<S0, S1, double>>(mesh, {5, 5});
    check_log_sum_exp<Matrix<S0, S1, double>>(mesh, {1, 1});
    check_log_sum_exp<Matrix<S1, R, double>>(mesh, {2, 70});
    check_log_sum_exp<Vector<R, S0, double>>(mesh, {3});
    check_log_sum_exp<Batch<S1, S2, float>>(mesh, {2, 3, 7}, 1e-5);
    check_log_sum_exp<Matrix<S0, S1, bf16>>(mesh, {5, 5}, 2e-2);

    Expect expect(mesh);
    const Dense x = reference::sample({4, 6}, 2);
    const auto y = typed<Vector<S0, R>>(apply_op(LogSumExp{}, place<Matrix<S0, S1>>(mesh, x)));
    expect(y, log_sum_exp({x}), {mesh.size(tp{}) > 1 ? 2 : 0, any_bytes});
  });
}

TEST_CASE("a user's operation runs under recompute and NoGrad") {
  on_planes([](const Plane& mesh) {
    using X = Matrix<S0, S1, double>;
    const auto once = [](const X& x) { return apply_op(LogSumExp{}, x); };
    const Dense x = smooth({5, 5}, 1);
    {
      const X leaf = place<X>(mesh, x).requires_grad();
      const NoGrad scope(mesh);
      expect_close(values_of(once(leaf)), log_sum_exp({x}).values, 1e-12);
    }
    const auto twice = [&](const X& leaf) { return recompute(once, leaf); };
    check_gradients<X>(mesh, {x}, twice, log_sum_exp);
  });
}

// x minus its row's mean, and that mean.
struct Center {
  static constexpr Signature signature{"rk->rk,r", Linearity::first, Dropped::reduced};

  struct Minus {
    TYPESHARD_KERNEL auto operator()(auto x, auto mean) const { return x - mean; }
  };
  struct Gradient {
    Divide divide;
    TYPESHARD_KERNEL auto operator()(auto dy, auto sum, auto dmean) const { return dy + divide(dmean - sum); }
  };

  static void forward(const auto& ctx, auto y, auto mean, auto x) {
    const auto means = ctx.reduce_rows(Sum{}, divide_by(x.global_extent(-1)), x);
    ctx.map(Minus{}, y, x, means);
    ctx.map(Value{}, ctx.unsqueeze(mean), means);
  }
  static void backward(const auto& ctx, auto dx, auto dy, auto dmean) {
    ctx.map(Gradient{divide_by(dy.global_extent(-1))}, dx, dy, ctx.reduce_rows(Sum{}, Value{}, dy),
            ctx.unsqueeze(dmean));
  }
};

template <class X>
void check_center(const Plane& mesh) {
  const auto mean = [](const Denses& x) { return reference::mean(x[0], 1); };
  const auto centered = [&](const Denses& x) { return x[0] - reference::reshape(mean(x), {x[0].shape[0], 1}); };
  const auto second = [](const X& x) { return std::get<1>(apply_op(Center{}, x)); };
  const auto first = [](const X& x) { return std::get<0>(apply_op(Center{}, x)); };
  const auto both = [](const X& x) {
    const auto [y, m] = apply_op(Center{}, x);
    return redistribute<R, R>(m) + redistribute<R, R>(sum<0>(sum<1>(y * y)));
  };
  const auto of_both = [&](const Denses& x) {
    return mean(x) + reference::sum(reference::flatten(centered(x) * centered(x)), 0);
  };
  check_gradients<X>(mesh, {smooth({5, 5}, 1)}, first, centered);
  check_gradients<X>(mesh, {smooth({5, 5}, 2)}, second, mean);
  check_gradients<X>(mesh, {smooth({3, 5}, 3)}, both, of_both);
}

TEST_CASE("each of a user's results has its own placements and gradient") {
  on_planes([](const Plane& mesh) {
    check_center<Matrix<S0, S1, double>>(mesh);

    const Dense x = smooth({5, 5}, 4);
    const auto [y, mean] = apply_op(Center{}, place<Matrix<P, S1, double>>(mesh, x));
    typed<Matrix<P, S1, double>>(y);
    expect_close(values_of(typed<Vector<P, R, double>>(mean)), reference::mean(x, 1).values, 1e-12);
  });
}

// Each row divided by its norm, and that norm.
struct Normalize {
  static constexpr Signature signature{"rk->rk,r", Linearity::none, Dropped::reduced};

  struct Root {
    TYPESHARD_KERNEL double operator()(double x) const { return std::sqrt(x); }
  };
  struct Over {
    TYPESHARD_KERNEL double operator()(double x, double norm) const { return x / norm; }
  };
  struct Gradient {
    TYPESHARD_KERNEL double operator()(double dy, double dnorm, double y, double norm, double dot) const {
      return (dy - y * dot) / norm + y * dnorm;
    }
  };

  static auto forward(const auto& ctx, auto y, auto norm, auto x) {
    ctx.map(Root{}, ctx.unsqueeze(norm), ctx.reduce_rows(Sum{}, Times{}, x, x));
    ctx.map(Over{}, y, x, ctx.unsqueeze(norm));
    return ctx.save_for_backward(y, ctx.unsqueeze(norm));
  }
  static void backward(const auto& ctx, auto dx, auto dy, auto dnorm, auto y, auto norm) {
    ctx.map(Gradient{}, dx, dy, ctx.unsqueeze(dnorm), y, norm, ctx.reduce_rows(Sum{}, Times{}, dy, y));
  }
};

TEST_CASE("a user's operation may save its results, and frees them with or without a backward pass") {
  on_planes([](const Plane& mesh) {
    using X = Matrix<S0, S1, double>;
    const auto library = [](const X& x) {
      const auto [y, norm] = apply_op(Normalize{}, x);
      return y + unsqueeze<1>(norm);
    };
    const auto expected = [](const Denses& x) {
      const Dense norm = reference::reshape(reference::sqrt(reference::sum(x[0] * x[0], 1)), {5, 1});
      return x[0] / norm + norm;
    };
    const auto recomputed = [&](const X& x) { return recompute(library, x); };
    const Dense whole = smooth({5, 5}, 1);
    check_gradients<X>(mesh, {whole}, library, expected);
    check_gradients<X>(mesh, {whole}, recomputed, expected);

    const X x = place<X>(mesh, whole).requires_grad();
    const Index before = mesh.memory().bytes_in_use;
    library(x);
    CHECK(mesh.memory().bytes_in_use <= before);
  });
}

// sigmoid(x) times w's transpose, with the activation saved.
struct GatedLinear {
  static constexpr Signature signature{"rk,nk->rn", Linearity::none, Dropped::summed};

  struct Sigmoid {
    TYPESHARD_KERNEL auto operator()(auto x) const { return 1 / (1 + std::exp(-x)); }
  };
  struct Gradient {
    TYPESHARD_KERNEL auto operator()(auto da, auto a) const { return da * a * (1 - a); }
  };

  template <class D, class T>
  static auto forward(const Context<D>& ctx, TensorRef<T> y, TensorRef<const T> x, TensorRef<const T> w) {
    const TensorRef<T> a = ctx.empty_like(x);
    ctx.map(Sigmoid{}, a, x);
    ctx.template gemm<Transpose::nt>(y, a, w);
    return ctx.save_for_backward(a, w);
  }
  static void backward(const auto& ctx, auto dx, auto dw, auto dy, auto a, auto w) {
    ctx.template gemm<Transpose::nn>(dx, dy, w);
    ctx.map(Gradient{}, dx, dx, a);
    ctx.template gemm<Transpose::tn>(dw, dy, a);
  }
};

template <class X, class W>
void check_gated_linear(const Plane& mesh, double tolerance = 1e-7) {
  const auto expected = [](const Denses& x) { return reference::linear(reference::sigmoid(x[0]), x[1]); };
  const auto library = [](const X& x, const W& w) { return apply_op(GatedLinear{}, x, w); };
  const Dense x = reference::sample({2, 5}, 1);
  const Dense w = reference::sample({3, 5}, 2);
  check_gradients<X, W>(mesh, {x, w}, library, expected, tolerance);

  // One gradient is not needed.
  const auto of_x = [&](const X& leaf) { return library(leaf, place<W>(mesh, w)); };
  const auto of_w = [&](const W& leaf) { return library(place<X>(mesh, x), leaf); };
  check_gradients<X>(mesh, {x}, of_x, [&](const Denses& in) { return expected({in[0], w}); }, tolerance);
  check_gradients<W>(mesh, {w}, of_w, [&](const Denses& in) { return expected({x, in[0]}); }, tolerance);
}

TEST_CASE("a user's operation multiplies matrices and saves its workspace") {
  on_planes([](const Plane& mesh) {
    check_gated_linear<Matrix<S0, S1, double>, Matrix<R, S1, double>>(mesh);
    check_gated_linear<Matrix<R, R, double>, Matrix<S1, S0, double>>(mesh);
    check_gated_linear<Matrix<S0, S1, bf16>, Matrix<R, R, bf16>>(mesh, 3e-2);
  });
}

// x times its global position, and each element's column.
struct Positions {
  static constexpr Signature signature{"rk->rk,rk", Linearity::none};
  using result_type = std::tuple<double, std::int64_t>;

  struct Scale {
    TYPESHARD_KERNEL double operator()(Index index, double x) const { return static_cast<double>(index) * x; }
  };
  struct Column {
    Index first, length;
    TYPESHARD_KERNEL void operator()(Index i, std::int64_t* out) const { out[i] = first + i % length; }
  };

  static void forward(const auto& ctx, auto y, auto columns, auto x) {
    ctx.map_indexed(Scale{}, y, x);
    ctx.for_each(Column{x.offset(1), x.extent(1)}, x.numel(), columns);
  }
  static void backward(const auto& ctx, auto dx, auto dy, auto /*dcolumns*/) { ctx.map_indexed(Scale{}, dx, dy); }
};

TEST_CASE("a user's functors get global positions, and results have their own element types") {
  on_planes_and_views([](const Plane& mesh) {
    using X = Matrix<S0, S1, double>;
    const Dense positions = reference::generate({4, 5}, [](const Indices& i) { return double(5 * i[0] + i[1]); });
    const Dense columns = reference::generate({4, 5}, [](const Indices& i) { return double(i[1]); });
    const auto library = [&](const X& x) {
      const auto [y, found] = apply_op(Positions{}, x);
      expect_close(values_of(typed<Matrix<S0, S1, std::int64_t>>(found)), columns.values, 0);
      return y;
    };
    check_gradients<X>(mesh, {smooth({4, 5}, 1)}, library, [&](const Denses& x) { return x[0] * positions; });
  });
}

struct SumOfProducts {
  static constexpr Signature signature{"k,k,k,k,k,k->k"};

  struct Formula {
    TYPESHARD_KERNEL auto operator()(auto a, auto b, auto c, auto d, auto e, auto f) const {
      return a * b + c * d + e * f;
    }
  };
  static void forward(const auto& ctx, auto y, auto a, auto b, auto c, auto d, auto e, auto f) {
    ctx.map(Formula{}, y, a, b, c, d, e, f);
  }
};

TEST_CASE("a user's operation takes six operands, and needs a backward only for gradients") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    const Dense a = reference::sample({5}, 1);
    const Dense b = reference::sample({5}, 2);
    const auto x = place<Vector<R, S0>>(mesh, a).requires_grad();
    const auto w = place<Vector<R, R>>(mesh, b);
    const auto y = apply_op(SumOfProducts{}, x, w, x, x, w, w);
    expect_close(values_of(y), (a * b + a * a + b * b).values, 1e-6);
    CHECK(mentions(error_of([&] { weighted_backward(y); }), "the operation has no gradient"));
  });
}

struct SumRow {
  Index length;

  TYPESHARD_KERNEL void operator()(Index row, float* y, const float* x) const {
    y[row] = 0;
    for (Index k = 0; k < length; ++k) y[row] += x[row * length + k];
  }
};

template <Dropped How>
struct LocalSum {
  static constexpr Signature signature{"rk->r", Linearity::none, How};

  static void forward(const auto& ctx, auto y, auto x) { ctx.for_each(SumRow{x.extent(1)}, y.numel(), y, x); }
};

template <Dropped How, Linearity Promise = Linearity::none, class Op = Sum>
struct Reduced {
  static constexpr Signature signature{"rk->r", Promise, How};

  static void forward(const auto& ctx, auto y, auto x) {
    ctx.map(Value{}, ctx.unsqueeze(y), ctx.reduce_rows(Op{}, Value{}, x));
  }
};

struct MeanOfPiece {
  static constexpr Signature signature{"rk->r", Linearity::none, Dropped::reduced};

  static void forward(const auto& ctx, auto y, auto x) {
    ctx.map(divide_by(x.extent(1)), ctx.unsqueeze(y), ctx.reduce_rows(Sum{}, Value{}, x));
  }
};

struct MeanOfPieceInTerm {
  static constexpr Signature signature{"rk->r", Linearity::none, Dropped::reduced};

  struct Scale {
    float factor;
    TYPESHARD_KERNEL float operator()(float x) const { return x * factor; }
  };
  static void forward(const auto& ctx, auto y, auto x) {
    ctx.map(Value{}, ctx.unsqueeze(y), ctx.reduce_rows(Sum{}, Scale{1 / static_cast<float>(x.extent(1))}, x));
  }
};

// The sum of its piece, times a statistic of the whole row.
struct HalfReduced {
  static constexpr Signature signature{"rk->r", Linearity::none, Dropped::reduced};

  static void forward(const auto& ctx, auto y, auto x) {
    ctx.for_each(SumRow{x.extent(1)}, y.numel(), y, x);
    ctx.map(Times{}, ctx.unsqueeze(y), ctx.unsqueeze(y), ctx.reduce_rows(Max{}, Value{}, x));
  }
};

struct MeanWithGradientOfPiece : MeanOfPiece {
  static void forward(const auto& ctx, auto y, auto x) {
    ctx.map(divide_by(x.global_extent(1)), ctx.unsqueeze(y), ctx.reduce_rows(Sum{}, Value{}, x));
  }
  static void backward(const auto& ctx, auto dx, auto dy) { ctx.map(divide_by(dx.extent(1)), dx, ctx.unsqueeze(dy)); }
};

struct LocalPositions {
  static constexpr Signature signature{"rk->rk"};

  struct Write {
    TYPESHARD_KERNEL void operator()(Index i, float* y) const { y[i] = static_cast<float>(i); }
  };
  static void forward(const auto& ctx, auto y, auto /*x*/) { ctx.for_each(Write{}, y.numel(), y); }
};

struct WithoutUnsqueeze {
  static constexpr Signature signature{"rk,r->rk"};

  static void forward(const auto& ctx, auto y, auto x, auto scale) { ctx.map(Times{}, y, x, scale); }
};

// Each rank owes one term of the scale's gradient, but gives the whole sum.
struct ScaleRows {
  static constexpr Signature signature{"rk,r->rk"};

  static auto forward(const auto& ctx, auto y, auto x, auto scale) {
    ctx.map(Times{}, y, x, ctx.unsqueeze(scale));
    return ctx.save_for_backward(x, scale);
  }
  static void backward(const auto& ctx, auto dx, auto dscale, auto dy, auto x, auto scale) {
    ctx.map(Times{}, dx, dy, ctx.unsqueeze(scale));
    ctx.map(Value{}, ctx.unsqueeze(dscale), ctx.reduce_rows(Sum{}, Times{}, dy, x));
  }
};

struct ReadsAbsentGradient {
  static constexpr Signature signature{"rk,rk->rk"};

  static void forward(const auto& ctx, auto y, auto a, auto b) { ctx.map(Times{}, y, a, b); }
  static void backward(const auto& ctx, auto da, auto db, auto dy) {
    ctx.map(Value{}, da, dy);
    ctx.map(Value{}, db, da);
  }
};

template <class F>
void refused(const char* words, F action) {
  on_mesh<Plane>({1, 2}, [&](const Plane& mesh) {
    const auto x = place<Matrix<R, S1>>(mesh, reference::sample({3, 12}, 1));
    const std::string message = error_of([&] { action(mesh, x); });
    INFO(message);
    CHECK(mentions(message, words));
  });
}

template <class Op>
void refused(const char* words) {
  refused(words, [](const Plane& /*mesh*/, const auto& x) { apply_op(Op{}, x); });
}

TEST_CASE("a user's forward must reduce across ranks as its signature says") {
  refused<LocalSum<Dropped::reduced>>("forward did not give the split dimension to reduce_rows");
  refused<Reduced<Dropped::summed>>("write Dropped::reduced");
  static_assert(!allowed<op::custom<Reduced<Dropped::whole>>, Matrix<R, S1>>);
  on_planes([](const Plane& mesh) {
    const Dense whole = reference::sample({3, 5}, 1);
    const auto x = place<Matrix<S0, S1>>(mesh, whole);
    const Values sums = reference::sum(whole, 1).values;
    expect_close(values_of(typed<Vector<S0, P>>(apply_op(LocalSum<Dropped::summed>{}, x))), sums, 0);
    expect_close(values_of(typed<Vector<S0, R>>(apply_op(Reduced<Dropped::reduced>{}, x))), sums, 0);
  });
}

TEST_CASE("samples show a forward or backward that depends on the split, with or without row statistics") {
  const char* const words = "does not keep to its signature";
  refused<LocalPositions>(words);
  refused<MeanOfPiece>(words);
  refused<MeanOfPieceInTerm>(words);
  refused("backward does not keep to its signature",
          [](const Plane& /*mesh*/, auto x) { apply_op(MeanWithGradientOfPiece{}, x.requires_grad()); });
  // With LaunchOptions::check, the replicas are compared first.
  refused<HalfReduced>("typeshard: ");
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto x = place<Matrix<P, S1>>(mesh, reference::sample({3, 12}, 1));
    CHECK(mentions(error_of([&] { apply_op(Reduced<Dropped::reduced, Linearity::first, Max>{}, x); }), "not linear"));
  });
}

TEST_CASE("the primitives refuse inputs that would give a wrong result") {
  const auto scale = [](const Plane& mesh) { return place<Vector<R, R>>(mesh, reference::sample({3}, 2)); };
  refused("an input does not broadcast to the output",
          [&](const Plane& mesh, const auto& x) { apply_op(WithoutUnsqueeze{}, x, scale(mesh)); });
  // Each rank's piece of x is 3 by 3, but one device could not do this.
  refused("an input does not broadcast to the output", [&](const Plane& mesh, const auto& /*x*/) {
    apply_op(WithoutUnsqueeze{}, place<Matrix<R, S1>>(mesh, reference::sample({3, 6}, 1)), scale(mesh));
  });
  refused("would be counted once for each rank", [&](const Plane& mesh, const auto& x) {
    weighted_backward(apply_op(ScaleRows{}, x, scale(mesh).requires_grad()));
  });
  refused("an input is a gradient that is not needed", [](const Plane& /*mesh*/, const auto& x) {
    weighted_backward(apply_op(ReadsAbsentGradient{}, x, (x * 2.0F).requires_grad()));
  });
}

}  // namespace

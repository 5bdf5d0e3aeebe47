// Sums in which the order cannot matter, by pre-rounding (Demmel and Nguyen, 2013). The largest term fixes three grids,
// each finer than the one before. Every term is cut into a multiple of each, and those add up exactly in doubles.
#pragma once

#include <bit>
#include <cmath>
#include <span>
#include <vector>

#include "typeshard/reproducible/product.hpp"

namespace typeshard::detail::reproducible {

inline constexpr int grids = 3;

// For terms that have been scaled to under 1.
struct Grids {
  // Adding one of these and taking it off again rounds to its grid.
  double rounders[grids];

  explicit Grids(Index terms) {
    const int bits = 51 - static_cast<int>(std::bit_width(to_size(terms)));
    for (int i = 0; i < grids; ++i) rounders[i] = std::ldexp(1.5, 52 - (i + 1) * bits);
  }

  // The power of two by which they are divided. Beside an infinity, it keeps finite terms from overflowing.
  static int exponent(double largest) {
    return std::isfinite(largest) ? std::ilogb(std::fmax(largest, 0x1p-1022)) + 1 : 1024;
  }
  static double scale(double largest) { return std::ldexp(1, -exponent(largest)); }

  // `sums` lie `stride` apart.
  static double total(const double* sums, Index stride, double largest, double divisor) {
    if (!std::isfinite(largest)) return sums[0];
    return std::ldexp((sums[0] + sums[stride] + sums[2 * stride]) / divisor, exponent(largest));
  }
};

// One pass over the terms: `length` rows of `columns`, which lie `stride` apart; or, if the stride is 1, one row.
template <Floating T>
struct SumPass {
  const T* x;
  Index length, columns, stride;
  bool squares;
  // Null in the first pass, which writes each column's largest magnitude to `out`. The second writes its sums.
  const Grids* of_sums;
  const double* scales;
  double* out;
  Index out_stride;

  template <int Bytes>
  TYPESHARD_INLINE static void run(const SumPass* pass) {
    constexpr int w = Bytes / 8;
    using Doubles = cpu::Vec<double, w>;
    const SumPass p = *pass;
    const bool is_row = p.stride == 1;
    for (Index j = 0; j < p.columns; j += w) {
      Doubles sums[grids] = {};
      const Doubles scale = p.of_sums == nullptr ? Doubles{}
                            : is_row             ? cpu::broadcast<w>(*p.scales)
                                                 : cpu::load_next<w>(p.scales + j, p.columns - j);
      for (Index i = 0; i < p.length; i += is_row ? w : 1) {
        Doubles term = __builtin_convertvector(
            cpu::load_next<w>(p.x + i * p.stride + j, is_row ? p.length - i : p.columns - j), Doubles);
        if (p.squares) term *= term;
        if (p.of_sums == nullptr) {
          // Magnitudes, NaN included, are in the order of their bits.
          using Bits = cpu::Vec<Index, w>;
          sums[0] =
              cpu::same_bits<Doubles>(cpu::vmax(cpu::same_bits<Bits>(sums[0]), cpu::same_bits<Bits>(term) & INT64_MAX));
          continue;
        }
        term *= scale;
        TYPESHARD_UNROLL
        for (int g = 0; g < grids; ++g) {
          const Doubles part = (term + p.of_sums->rounders[g]) - p.of_sums->rounders[g];
          sums[g] += part;
          term -= part;
        }
      }
      for (int g = 0; g < (p.of_sums != nullptr ? grids : 1); ++g) {
        if (!is_row) cpu::store_next<w>(p.out + g * p.out_stride + j, p.columns - j, sums[g]);
        if (is_row)
          p.out[g * p.out_stride] = p.of_sums != nullptr ? cpu::horizontal_sum(sums[g]) : cpu::horizontal_max(sums[g]);
      }
    }
  }
};

// Several sums, whose terms lie in any number of arrays on the ranks along `axes`.
class ExactSums {
 public:
  struct Terms {
    DType type;
    const std::byte* data;
    // The sums are [outer, inner].
    Span span;
  };

  // Collective. No sum has more than `most_terms` terms.
  ExactSums(const DeviceMesh& mesh, Mask axes, Index count, Index most_terms, std::span<const Terms> arrays,
            bool squares, const CallSite& site)
      : count_(count), squares_(squares), grids_(most_terms) {
    const auto pass = [&](Index rows, Reduction op, const double* scales) {
      Array own =
          allocate(mesh, partial_on(with_shape(mesh.grid().layout, DType::f64, {1, {rows * count}}), axes, op), site);
      fill_identity(*own, Reduction::sum);
      for (const Terms& terms : arrays) {
        with_type(terms.type, [&]<class T>(T /*type*/) {
          add(reinterpret_cast<const T*>(terms.data), terms.span, scales, own->as<double>());
        });
      }
      return own;
    };
    largest_ = all_reduced<Cpu, double, Reduction::max>(pass(1, Reduction::max, nullptr), axes, site);
    std::vector<double> scales(to_size(count));
    for (Index i = 0; i < count; ++i) scales[to_size(i)] = Grids::scale(largest_->as<double>()[i]);
    sums_ = all_reduced<Cpu, double, Reduction::sum>(pass(count > 0 ? grids : 0, Reduction::sum, scales.data()), axes,
                                                     site);
  }

  double at(Index i, double divisor) const {
    return Grids::total(sums_->as<double>() + i, count_, largest_->as<double>()[i], divisor);
  }

 private:
  // With one sum, the arrays may be many. Otherwise there is one.
  template <Floating T>
  void add(const T* x, const Span& span, const double* scales, double* out) const {
    const auto pass = [&](const T* first, Index length, Index columns, Index sum, double* to, Index to_stride) {
      const SumPass<T> p{first,
                         length,
                         columns,
                         span.inner,
                         squares_,
                         scales != nullptr ? &grids_ : nullptr,
                         scales != nullptr ? scales + sum : nullptr,
                         to,
                         to_stride};
      cpu::dispatch<SumPass<T>>(&p);
    };
    if (count_ == 0 || span.length == 0) return;
    if (count_ == 1) {
      struct Part {
        double at[grids];
      };
      const cpu::Chunks<Part> parts(span.length, [&](Index first, Index length) {
        Part part{};
        pass(x + first, length, 1, 0, part.at, 1);
        return part;
      });
      for (Index i = 0; i < parts.count; ++i) {
        if (scales == nullptr) *out = Fold<Reduction::max>{}(*out, parts.results[i].at[0]);
        for (int g = 0; g < grids && scales != nullptr; ++g) out[g] += parts.results[i].at[g];
      }
      return;
    }
    cpu::in_parallel(count_, 32 * ceil_div(cpu::least_share, 32 * span.length), [&](Index begin, Index end) {
      for (Index columns = 0; begin < end; begin += columns) {
        const Index column = begin % span.inner;
        columns = min(span.inner - column, end - begin);
        pass(x + (begin - column) * span.length + column, span.length, columns, begin, out + begin, count_);
      }
    });
  }

  Index count_;
  bool squares_;
  Grids grids_;
  Array largest_, sums_;
};

// A complex number is two real ones.
inline void sum(const TensorImpl& y, const SummedDims& dims, double divisor, const CallSite& site) {
  const TensorImpl& x = *dims.x;
  const DType type = part_type(x.layout.dtype);
  ExactSums::Terms terms{type, x.data, span_of(x.box, dims.begin, dims.end)};
  terms.span.inner *= is_complex(x.layout.dtype) ? 2 : 1;
  const Index count = terms.span.outer * terms.span.inner;
  const ExactSums sums(x.mesh, axes_splitting(x.layout, dim_range(dims.begin, dims.end)), count,
                       product(x.layout.extent, dims.begin, dims.end), {&terms, 1}, false, site);
  with_type(type, [&]<class T>(T /*type*/) {
    for (Index i = 0; i < count; ++i) y.as<T>()[i] = convert<T>(sums.at(i, divisor));
  });
}

inline double sum_of_squares(const DeviceMesh& mesh, std::span<const Array> pieces, const CallSite& site) {
  const Mask all = dim_range(0, mesh.grid().layout.axes);
  const Array count = allocate(mesh, summed_on(with_shape(mesh.grid().layout, DType::i64, {}), all), site);
  *count->as<Index>() = 0;
  std::vector<ExactSums::Terms> arrays;
  for (const Array& piece : pieces) {
    arrays.push_back({piece->layout.dtype, piece->data, {1, piece->box.count, 1}});
    *count->as<Index>() += piece->box.count;
  }
  return ExactSums(mesh, all, 1, *all_reduced<Cpu, Index, Reduction::sum>(count, all, site)->as<Index>(), arrays, true,
                   site)
      .at(0, 1);
}

// Adding integers keeps the sign of a zero, and the payload of a NaN.
inline Array merge(const Array& x, Mask axes, const CallSite& site) {
  if (group_size(x->mesh.grid().layout, axes) == 1) return x;
  const Layout words = summed_on(with_shape(x->mesh.grid().layout, DType::i16, {1, {x->bytes() / 2}}), axes);
  const Array all =
      all_reduced<Cpu, std::int16_t, Reduction::sum>(alias(*x, x->mesh, words, whole_box(words)), axes, site);
  return alias(*all, x->mesh, x->layout, x->box);
}

}  // namespace typeshard::detail::reproducible

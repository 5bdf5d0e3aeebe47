// Shapes of whole tensors and of pieces, with static and dynamic extents in one type.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <string>

#include "typeshard/core/error.hpp"
#include "typeshard/layout/describe.hpp"
#include "typeshard/layout/extent.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard {
namespace detail {

// `given` holds either the dyn extents of `declared` or all of its extents.
[[gnu::noinline]] constexpr Extents checked_extents(Extents declared, const Index* given, int count,
                                                    const CallSite& site) {
  for (int d = 0, next = 0; d < declared.dims; ++d) {
    if (count == declared.dims || declared.at[d] == dyn) {
      declared.at[d] = checked_extent(declared.at[d], given[next++], site);
    }
  }
  if (!is_within_limit(declared.at, declared.dims)) {
    fail(site, {"a tensor has at most 2^58 elements: given ", describe_extents(declared.at, declared.dims)});
  }
  return declared;
}

template <bool IsLocal, AnySize E>
constexpr Index size_for_shape(E size) {
  static_assert(IsLocal || !LocalExtent<E>,
                "typeshard: a Local extent was given where a global one belongs; use the tensor's own extent<I>()");
  static_assert(!IsLocal || !GlobalExtent<E>,
                "typeshard: a Global extent was given where a local one belongs; use x.local().extent<I>(), or "
                "local_extent<Axis>(mesh, extent)");
  return static_cast<Index>(size);
}

// A variadic constructor cannot have a defaulted SourceLocation parameter, so its first argument captures the location.
template <bool IsLocal>
struct FirstExtent {
  Index value;
  SourceLocation where;

  template <AnySize E>
  constexpr FirstExtent(E size, SourceLocation call = {}) : value(size_for_shape<IsLocal>(size)), where(call) {}
};

using GivenExtents = std::initializer_list<Index>;

template <Index... E>
constexpr Extents make_extents() {
  Extents extents;
  extents.is_refused = sizeof...(E) > max_dims || ((E < dyn) || ...);
  if constexpr (sizeof...(E) <= max_dims) ((extents.at[extents.dims++] = max(E, dyn)), ...);
  return extents;
}

// A static_assert in the class itself would leave the class unusable on clang, and cause more errors.
template <bool Fits, bool AreSizes>
auto require_extents() {
  static_assert(Fits, "typeshard: a tensor has at most 6 dimensions; merge some of them");
  static_assert(AreSizes, "typeshard: a size cannot be negative; write dyn for one known only at run time");
}

// A constructor tag for extents that are known to match the type.
struct Unchecked {};

// The part of a shape that does not depend on its type.
class ShapeValue {
 public:
  [[gnu::noinline]] constexpr explicit ShapeValue(const Extents& extents) : extents_(extents) {}
  [[gnu::noinline]] constexpr ShapeValue(const Extents& declared, const Index* given, int count, const char* name,
                                         SourceLocation where)
      : extents_(checked_extents(declared, given, count, {name, where})) {}

 protected:
  Extents extents_;

 private:
  friend constexpr const Extents& extents_of(const ShapeValue& shape) { return shape.extents_; }
};

template <bool IsLocal, Index... E>
class BasicShape : public ShapeValue {
  using Checked = decltype(require_extents<sizeof...(E) <= max_dims, ((E >= dyn) && ...)>());
  static constexpr int dynamic_dims = ((E == dyn ? 1 : 0) + ... + 0);
  static constexpr Extents declared = make_extents<E...>();

 public:
  static constexpr bool is_local = IsLocal;
  static constexpr int dims = sizeof...(E);

  // Static extents convert to dyn implicitly; the reverse is explicit and checked. These are two constructors because
  // g++ 12 drops explicit(bool) from an inherited one.
  template <Index... Other>
    requires(sizeof...(Other) == sizeof...(E) && ((E == dyn || E == Other) && ...))
  constexpr BasicShape(const BasicShape<IsLocal, Other...>& other, SourceLocation /*where*/ = {})
      : ShapeValue(extents_of(other)) {}

  template <Index... Other>
    requires(sizeof...(Other) == sizeof...(E) && (may_equal(E, Other) && ...) && ((E != dyn && Other == dyn) || ...))
  constexpr explicit BasicShape(const BasicShape<IsLocal, Other...>& other, SourceLocation where = {})
      : BasicShape(extents_of(other).at, dims, where) {}

  constexpr explicit BasicShape(const Index* extents, Unchecked /*tag*/) : ShapeValue(declared) {
    for (int d = 0; d < declared.dims; ++d) extents_.at[d] = extents[d];
  }

  template <int Dim>
  constexpr auto extent() const {
    static_assert(Dim >= 0 && Dim < dims, "typeshard: the shape has no such dimension; they are counted from 0");
    constexpr int dim = Dim >= 0 && Dim < dims ? Dim : 0;
    return std::conditional_t<IsLocal, Local<declared.at[dim]>, Global<declared.at[dim]>>(extents_.at[dim]);
  }

  constexpr Index size() const { return product(extents_.at, 0, declared.dims); }

  // For code that handles any number of dimensions.
  constexpr std::array<Index, sizeof...(E)> to_array() const {
    std::array<Index, sizeof...(E)> plain{};
    for (std::size_t d = 0; d < plain.size(); ++d) plain[d] = extents_.at[d];
    return plain;
  }

 protected:
  // Shape and LocalShape define their own constructors: g++ omits the user's line from an error in an inherited one.
  constexpr BasicShape(const Index* given, int count, SourceLocation where)
      : ShapeValue(declared, given, count, IsLocal ? "LocalShape" : "Shape", where) {}
  constexpr explicit BasicShape(std::integral_constant<int, 0>) : ShapeValue(declared) {}

  template <int Given>
  static constexpr int checked_count() {
    static_assert(Given == dynamic_dims || Given == dims,
                  "typeshard: a shape is built from exactly its dynamic extents, or from all of its extents");
    return Given == dynamic_dims || Given == dims ? Given : 0;
  }
};

}  // namespace detail

/// The shape of a whole tensor, built from exactly its dynamic extents, or from all: `Shape<64, dyn, 1024>{16}`.
/// `.extent<I>()` is a `Global`, and `.size()` counts the elements.
template <Index... E>
struct Shape : detail::BasicShape<false, E...> {
  using detail::BasicShape<false, E...>::BasicShape;

  constexpr Shape() : Shape::BasicShape(std::integral_constant<int, Shape::template checked_count<0>()>{}) {}
  template <detail::AnySize... Rest>
  constexpr explicit Shape(detail::FirstExtent<false> first, Rest... rest)
      : Shape::BasicShape(detail::GivenExtents{first.value, detail::size_for_shape<false>(rest)...}.begin(),
                          Shape::template checked_count<1 + sizeof...(Rest)>(), first.where) {}
};

/// The shape of one rank's piece. Like `Shape`, but its extents are `Local`, and neither converts to the other.
template <Index... E>
struct LocalShape : detail::BasicShape<true, E...> {
  using detail::BasicShape<true, E...>::BasicShape;

  constexpr LocalShape()
      : LocalShape::BasicShape(std::integral_constant<int, LocalShape::template checked_count<0>()>{}) {}
  template <detail::AnySize... Rest>
  constexpr explicit LocalShape(detail::FirstExtent<true> first, Rest... rest)
      : LocalShape::BasicShape(detail::GivenExtents{first.value, detail::size_for_shape<true>(rest)...}.begin(),
                               LocalShape::template checked_count<1 + sizeof...(Rest)>(), first.where) {}
};

namespace detail {

template <class S>
inline constexpr bool is_shape = false;
template <Index... E>
inline constexpr bool is_shape<Shape<E...>> = true;
template <Index... E>
inline constexpr bool is_shape<LocalShape<E...>> = true;

template <class S>
concept AnyShape = is_shape<S>;

// The static extents of a shape type, with dyn for the others.
template <class S>
inline constexpr Extents declared_extents;
template <template <Index...> class Kind, Index... E>
inline constexpr Extents declared_extents<Kind<E...>> = make_extents<E...>();

}  // namespace detail

template <detail::AnyShape A, detail::AnyShape B>
  requires(A::is_local == B::is_local && A::dims == B::dims)
constexpr bool operator==(const A& a, const B& b) {
  for (int d = 0; d < A::dims; ++d) {
    if (extents_of(a).at[d] != extents_of(b).at[d]) return false;
  }
  return true;
}

/// `[64, 16, 1024]`
template <detail::AnyShape S>
std::string to_string(const S& shape) {
  return detail::describe_extents(extents_of(shape).at, S::dims);
}

template <class Traits, detail::AnyShape S>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, const S& shape) {
  return out << to_string(shape);
}

}  // namespace typeshard

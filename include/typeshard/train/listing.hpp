// Visits every tensor of a model, by calling its `parameters` members recursively.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "typeshard/tensor/local_tensor.hpp"

namespace typeshard::detail {

template <class X>
concept Sequence = requires(const X& parts) { parts.begin() != parts.end(); };

template <class X>
concept Optional = requires(const X& part) {
  static_cast<bool>(part);
  *part;
};

// Deliberately wide, so that `add` can reject a type that is not a model with the library's own message.
template <class X>
concept Listable = std::is_class_v<X> || std::is_pointer_v<X> || std::is_array_v<X>;

}  // namespace typeshard::detail

namespace typeshard::op {

/// Tensor. Listing it among a model's parameters.
struct parameter {
  template <AnyTensor X>
  static constexpr InferResult infer() {
    if (Traits<X>::is_refused) return Status{already_refused};
    if (!MeshTensor<X>) return Status{rule::local_parameter};
    return partial_axes(Traits<X>::declared) == 0 ? Status{} : Status{rule::partial_parameter};
  }
};

}  // namespace typeshard::op

namespace typeshard::detail {

// `Self` provides `take<Device, Element, IsTrained>(name, handle, site)` and the constant `needs_names`.
template <class Self>
class ParameterVisitor {
 public:
  template <Listable Part>
  void add(std::string_view name, const Part& part, SourceLocation where = {}) {
    if constexpr (AnyTensor<Part>) {
      list<true>(name, part, where);
    } else if constexpr (requires { part.parameters(std::declval<Self&>()); }) {
      const Scope scope(path_, name);
      part.parameters(static_cast<Self&>(*this));
    } else if constexpr (Sequence<Part> || std::is_array_v<Part>) {
      const Scope scope(path_, name);
      Index i = 0;
      for (const auto& element : part) add(Self::needs_names ? std::to_string(i++) : std::string(), element, where);
    } else if constexpr (Optional<Part>) {
      if (part) add(name, *part, where);
    } else {
      CompileError<rule::not_a_model.id, op::parameter, Part>::raise();
    }
  }

  template <AnyTensor X>
  void buffer(std::string_view name, const X& tensor, SourceLocation where = {}) {
    list<false>(name, tensor, where);
  }

 private:
  friend Self;
  ParameterVisitor() = default;

  // Appends a name to the dotted path until the end of the scope.
  class Scope {
   public:
    Scope(std::string& path, std::string_view name) : path_(path), length_(path.size()) {
      if (Self::needs_names) path.append(path.empty() || name.empty() ? "" : ".").append(name);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { path_.resize(length_); }

   private:
    std::string& path_;
    std::size_t length_;
  };

  template <bool IsTrained, AnyTensor X>
  auto list(std::string_view name, const X& x, SourceLocation where) {
    using Inferred = Infer<op::parameter, X>;
    if constexpr (Inferred::ok) {
      if (!x.has_value()) return;
      const Scope scope(path_, name);
      static_cast<Self&>(*this).template take<typename X::device_type, typename X::element_type, IsTrained>(
          path_, x, {"a list of parameters", where});
    } else {
      Reason<Inferred>::raise();
    }
  }

  std::string path_;
};

}  // namespace typeshard::detail

// Prints one rank's piece of an array.
#pragma once

#include <cstdio>
#include <string>

#include "typeshard/runtime/array.hpp"

namespace typeshard::detail {

// Nested lists of a piece's elements, in columns, with the middle of a large piece left out.
class ValuePrinter {
 public:
  TYPESHARD_COLD static std::string print(const TensorImpl& x) {
    ValuePrinter printer(x);
    // The first pass finds the width of a column.
    printer.list(0, 0);
    printer.out_.clear();
    printer.list(0, 0);
    return printer.out_;
  }

 private:
  static constexpr Index max_values = 256;
  static constexpr Index max_extent = 16;

  explicit ValuePrinter(const TensorImpl& x) : x_(x) {
    if (shown() == x.box.count && x.box.count <= max_values) return;
    edge_ = 3;
    while (shown() > max_values) --edge_;
  }

  Index shown() const {
    Index count = 1;
    for (int d = 0; d < x_.box.dims; ++d) count *= min(x_.box.extent[d], 2 * edge_);
    return count;
  }

  // `outer` counts the lists of dimension `dim` that come before this one.
  void list(int dim, Index outer) {
    if (dim == x_.box.dims) return value(outer);
    const Index extent = x_.box.extent[dim];
    const int inner = x_.box.dims - dim - 1;
    const std::string gap = inner == 0 ? ", " : (inner == 1 ? ",\n" : ",\n\n") + std::string(to_size(dim + 1), ' ');
    out_ += '[';
    for (Index i = 0; i < extent; ++i) {
      if (i > 0) out_ += gap;
      if (i == edge_ && extent > 2 * edge_) {
        append(out_, {"...", gap});
        i = extent - edge_;
      }
      list(dim + 1, outer * extent + i);
    }
    out_ += ']';
  }

  static std::string real(double number) {
    char text[32];
    std::snprintf(text, sizeof text, "%g", number);
    // Commas separate the values, so the decimal mark is a point in every locale.
    for (char* at = text; *at != '\0'; ++at) *at = *at == ',' ? '.' : *at;
    return text;
  }

  // `at` is in the device's memory.
  std::string number_at(const std::byte* at, DType type) const {
    return visit_dtype(type, [&]<class T>(T element) {
      x_.rank().queue().download(at, reinterpret_cast<std::byte*>(&element), sizeof(T));
      if constexpr (Integral<T>) {
        return std::to_string(element);
      } else {
        return real(convert<double>(element));
      }
    });
  }

  // The first bytes, in the order of memory.
  std::string bytes_at(const std::byte* at) const {
    unsigned char bytes[8] = {};
    const Index count = min(x_.element_size(), sizeof bytes);
    x_.rank().queue().download(at, reinterpret_cast<std::byte*>(bytes), count);
    std::string text = "<";
    for (Index i = 0; i < 2 * count; ++i)
      text += "0123456789abcdef"[i % 2 == 0 ? bytes[i / 2] / 16 : bytes[i / 2] % 16];
    return text + (count < x_.element_size() ? "...>" : ">");
  }

  std::string text_at(Index position) const {
    const DType type = x_.layout.dtype;
    const std::byte* at = x_.data + position * x_.element_size();
    if (!is_number(type)) return bytes_at(at);
    std::string text = number_at(at, part_type(type));
    if (type == DType::boolean) return text == "0" ? "false" : "true";
    if (!is_complex(type)) return text;
    const std::string imaginary = number_at(at + x_.element_size() / 2, part_type(type));
    return join({text, imaginary[0] == '-' ? "" : "+", imaginary, "i"});
  }

  void value(Index position) {
    const std::string text = text_at(position);
    if (text.size() > width_) width_ = text.size();
    out_.append(x_.box.dims > 1 ? width_ - text.size() : 0, ' ').append(text);
  }

  const TensorImpl& x_;
  // How many elements are shown at each end of a dimension.
  Index edge_ = max_extent / 2;
  std::size_t width_ = 0;
  std::string out_;
};

// `rank 1's piece [3:6, :]`
TYPESHARD_COLD inline std::string describe_holding(const TensorImpl& x) {
  const Layout& layout = x.layout;
  if (layout.axes == 0) return join({"local to rank ", x.rank().index()});
  const Index terms = group_size(layout, partial_axes(layout));
  bool is_whole = true;
  for (int d = 0; d < layout.dims; ++d) is_whole = is_whole && x.box.extent[d] == layout.extent[d];
  if (is_whole && terms == 1) return "the whole";
  if (x.box.count == 0) return join({"rank ", x.mesh.index(), "'s piece is empty"});
  const std::string part = is_whole ? "the whole" : "piece " + describe_box(x.box, layout);
  if (terms == 1) return join({"rank ", x.mesh.index(), "'s ", part});
  return join({"rank ", x.mesh.index(), "'s term, one of ", terms, ", of ", part});
}

// Does not communicate.
TYPESHARD_COLD inline std::string print(const TensorImpl& x) {
  const std::string layout = describe(x.layout, x.mesh.names());
  if (x.is_away()) return layout + (x.shard != nullptr ? ", split by fully_shard and not gathered" : ", a stale view");
  std::string heading = join({layout, ", ", describe_holding(x)});
  if (x.box.count == 0) return heading;
  return heading + (x.rank().queue().holds_data()
                        ? ":\n" + ValuePrinter::print(x.strides != nullptr ? *snapshot(x, x.exposed_by) : x)
                        : ", with no data");
}

}  // namespace typeshard::detail

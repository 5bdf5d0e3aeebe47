// Parses and validates the header of one GGUF file.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/io/gguf_metadata.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

inline constexpr Index max_gguf_header_bytes = Index{1} << 27;
// Of keys, and of tensors.
inline constexpr Index max_gguf_entries = 65536;

struct GgmlType {
  Index id;
  std::string_view name;
  Index block;
  Index block_bytes;
};

inline constexpr GgmlType ggml_types[] = {
    {0, "F32", 1, 4},         {1, "F16", 1, 2},         {2, "Q4_0", 32, 18},      {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},      {7, "Q5_1", 32, 24},      {8, "Q8_0", 32, 34},      {9, "Q8_1", 32, 36},
    {10, "Q2_K", 256, 84},    {11, "Q3_K", 256, 110},   {12, "Q4_K", 256, 144},   {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},   {15, "Q8_K", 256, 292},   {16, "IQ2_XXS", 256, 66}, {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98}, {19, "IQ1_S", 256, 50},   {20, "IQ4_NL", 32, 18},   {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},   {23, "IQ4_XS", 256, 136}, {24, "I8", 1, 1},         {25, "I16", 1, 2},
    {26, "I32", 1, 4},        {27, "I64", 1, 8},        {28, "F64", 1, 8},        {29, "IQ1_M", 256, 56},
    {30, "BF16", 1, 2},       {34, "TQ1_0", 256, 54},   {35, "TQ2_0", 256, 66},   {39, "MXFP4", 32, 17},
    {40, "NVFP4", 64, 36},    {41, "Q1_0", 128, 18},    {42, "Q2_0", 64, 18},     {43, "F8_E4M3", 1, 1}};

// Constructing it parses the header. Nothing is allocated for a count or a length until the file is seen to back it.
class GgufHeader {
 public:
  GgufMetadata metadata;
  StoredTensors tensors;

  TYPESHARD_COLD explicit GgufHeader(const std::string& path) : file_(path) {
    metadata.file = path;
    check_signature();
    const Index tensor_count = take_count("tensors", 24, max_gguf_entries);
    const Index key_count = take_count("keys", 13, max_gguf_entries);
    for (Index i = 0; i < key_count; ++i) take_key();
    const Index metadata_end = at_;
    const Index alignment = metadata.get<std::uint32_t>("general.alignment", 32);
    if (!std::has_single_bit(to_size(alignment))) {
      metadata.refuse("general.alignment", join({"is ", alignment, "; expected a power of two"}));
    }
    for (Index i = 0; i < tensor_count; ++i) take_tensor(alignment);
    place_tensors((at_ + alignment - 1) / alignment * alignment);
    metadata.header.resize(to_size(metadata_end));
    metadata.header.shrink_to_fit();
  }

 private:
  [[noreturn]] void refuse(const std::string& problem) const {
    throw_file_error(file_.path(), subject_ + ' ' + problem);
  }

  // The result lasts until the next call.
  std::string_view take_bytes(Index bytes) {
    std::string& buffer = metadata.header;
    const Index end = at_ + bytes;
    if (const Index held = std::ssize(buffer); end > held) {
      if (end > file_.size()) refuse(join({"is truncated: the file ends after ", file_.size(), " bytes"}));
      if (end > max_gguf_header_bytes) refuse(join({"passes the header's limit of ", max_gguf_header_bytes, " bytes"}));
      const Index wanted = min(max(end, 2 * held + 65536), min(file_.size(), max_gguf_header_bytes));
      buffer.resize(to_size(wanted));
      file_.read(held, wanted - held, buffer.data() + held);
    }
    return {buffer.data() + std::exchange(at_, end), to_size(bytes)};
  }

  template <std::unsigned_integral T>
  T take() {
    T value = 0;
    take_bytes(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  // The number of things that follow, of at least `bytes_each`.
  Index take_count(const char* things, Index bytes_each, Index limit) {
    const auto count = take<std::uint64_t>();
    const Index rest = file_.size() - at_;
    const bool is_over_limit = std::cmp_greater(count, limit);
    if (!is_over_limit && static_cast<Index>(count) * bytes_each <= rest) return static_cast<Index>(count);
    const std::string stated = "is said to have " + std::to_string(count) + ' ' + things + ", but ";
    refuse(is_over_limit ? join({stated, "the limit is ", limit})
                         : join({"is truncated: it ", stated, "only ", rest, " bytes follow"}));
  }

  // Later errors are about what has this name.
  std::string take_name(const std::string& kind, Index limit) {
    subject_ = join({"the name of the ", kind, " at byte ", at_});
    std::string name(take_bytes(take_count("bytes", 1, limit)));
    subject_ = kind + ' ' + in_quotes(name);
    return name;
  }

  void check_signature() {
    if (file_.size() < 4 || take_bytes(4) != "GGUF") {
      file_.refuse_lfs_pointer();
      throw_file_error(file_.path(), "is not a GGUF file: expected 'GGUF' at its start");
    }
    const Index version = take<std::uint32_t>();
    if (version == 2 || version == 3) return;
    if (version != 0 && version % 65536 == 0) throw_file_error(file_.path(), "is big-endian; expected little-endian");
    throw_file_error(file_.path(), join({"has GGUF version ", version, "; expected 2 or 3"}));
  }

  GgufValueType take_value_type() {
    const Index id = take<std::uint32_t>();
    if (id >= std::ssize(gguf_value_types)) refuse(join({"has the unknown value type ", id}));
    return gguf_value_types[id];
  }

  void take_key() {
    std::string key = take_name("key", 65535);
    GgufMetadata::Entry entry{take_value_type()};
    if (entry.type.kind == GgufKind::array) {
      entry = {take_value_type(), true};
      if (entry.type.kind == GgufKind::array) refuse("is an array of arrays; expected numbers, BOOL or STRING in it");
      entry.count = take_count("elements", entry.type.bytes, max_gguf_header_bytes / entry.type.bytes);
    }
    entry.position = at_;
    if (entry.type.kind == GgufKind::string) {
      for (Index i = 0; i < entry.count; ++i) take_bytes(take_count("bytes in a string", 1, max_gguf_header_bytes));
    } else {
      take_bytes(entry.count * entry.type.bytes);
    }
    if (!metadata.entries.emplace(std::move(key), entry).second) refuse("appears twice");
  }

  // Its position is left relative to the start of the data.
  void take_tensor(Index alignment) {
    const std::string name = take_name("tensor", 255);
    const Index dims = take<std::uint32_t>();
    if (dims > 4) refuse(join({"is said to have ", dims, " dimensions, but the limit is 4"}));
    std::vector<Index> shape(to_size(dims));
    for (std::size_t d = shape.size(); d-- > 0;) shape[d] = static_cast<Index>(take<std::uint64_t>());
    const Index count = checked_element_count(shape).value_or(-1);
    if (count < 0) refuse("has a shape whose product overflows; the limit is 2^58");

    const Index id = take<std::uint32_t>();
    const GgmlType* type = std::ranges::find(ggml_types, id, &GgmlType::id);
    if (type == std::end(ggml_types)) refuse(join({"has the unknown ggml type ", id}));
    if ((dims == 0 ? 1 : shape.back()) % type->block != 0) {
      refuse(join({"has shape ", list_text(shape), ", whose rows are not whole ", std::string(type->name),
                   " blocks of ", type->block}));
    }
    const StoredType dtype{type->name, 8 * type->block_bytes, type->block};

    const auto offset = take<std::uint64_t>();
    const std::string start = "starts at byte " + std::to_string(offset) + " of the data";
    if (std::cmp_greater(offset, max_elements)) refuse(start + ", which overflows");
    const auto position = static_cast<Index>(offset);
    if (position % alignment != 0) refuse(join({start, "; expected a multiple of the alignment, ", alignment}));
    StoredTensor tensor{name, file_.path(), dtype, std::move(shape), position, dtype.bytes_of(count), file_.version()};
    if (!tensors.emplace(name, std::move(tensor)).second) refuse("appears twice");
  }

  void place_tensors(Index data_start) {
    std::vector<StoredTensor*> ordered;
    for (auto& named : tensors) ordered.push_back(&named.second);
    std::ranges::sort(ordered, {}, [](const StoredTensor* t) { return std::pair(t->position, t->bytes); });
    const StoredTensor* previous = nullptr;
    for (StoredTensor* tensor : ordered) {
      tensor->position += data_start;
      if (previous != nullptr && tensor->position < previous->position + previous->bytes) {
        throw_tensor_error(file_.path(), tensor->name, "overlaps " + in_quotes(previous->name));
      }
      if (const Index end = tensor->position + tensor->bytes; end > file_.size()) {
        throw_tensor_error(file_.path(), tensor->name,
                           join({"is truncated: it ends at byte ", end, ", but the file has ", file_.size()}));
      }
      previous = tensor;
    }
  }

  InputFile file_;
  Index at_ = 0;
  std::string subject_ = "its header";
};

}  // namespace typeshard::detail

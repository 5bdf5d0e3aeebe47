// Shares pieces with PyTorch, NumPy, JAX and others, without a copy. This header needs DLPack's.
#pragma once

#include "typeshard/sharding.hpp"

// PyTorch, among others, brings a copy of this header under another path.
#ifndef DLPACK_DLPACK_H_
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#else
#error "typeshard: <typeshard/dlpack.hpp> needs <dlpack/dlpack.h>; install DLPack, or include a copy of it first"
#include <DLPack>  // Unlike #error, a missing file stops the compiler.
#endif
#endif

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "typeshard/layout/strides.hpp"

namespace typeshard {

/// How memory is shared through DLPack.
struct DlpackOptions {
  /// The side that receives the memory will not write it.
  bool read_only = false;
  /// On `Cuda`, the `cudaStream_t` on which the other library uses the memory; null is the default stream. It must
  /// last as long as the memory is shared.
  void* stream = nullptr;
};

namespace detail::dlpack {

#ifdef DLPACK_MAJOR_VERSION
using Newest = DLManagedTensorVersioned;

inline void set_version_and_flags(Newest& managed, bool is_read_only) {
  managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed.flags = is_read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
}

// In another major version, the deleter is the only other field that is safe to read.
inline bool is_flagged_read_only(const Newest& managed, int rank, const CallSite& site) {
  if (managed.version.major != DLPACK_MAJOR_VERSION) {
    fail_on(rank, site, "typeshard: the DLPack tensor is of another major version; ask its producer for ours",
            join({"given ", Index{managed.version.major}, ", expected ", DLPACK_MAJOR_VERSION}));
  }
  return (managed.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
}
#else
using Newest = DLManagedTensor;
#endif

inline void set_version_and_flags(DLManagedTensor& /*managed*/, bool /*is_read_only*/) {}
inline bool is_flagged_read_only(const DLManagedTensor& /*managed*/, int /*rank*/, const CallSite& /*site*/) {
  return false;
}

template <class M>
concept ManagedTensor = std::same_as<M, Newest> || std::same_as<M, DLManagedTensor>;

struct CallDeleter {
  void operator()(ManagedTensor auto* managed) const noexcept {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

template <ManagedTensor Managed>
using Owned = std::unique_ptr<Managed, CallDeleter>;

constexpr DLDataType type_of(DType type) {
  // Headers before DLPack 0.8 have no name for it.
  constexpr int bool_code = 6;
  int code = is_unsigned(type) ? kDLUInt : kDLInt;
  if (is_floating(type)) code = type == DType::bf16 ? kDLBfloat : kDLFloat;
  if (is_complex(type)) code = kDLComplex;
  if (type == DType::boolean) code = bool_code;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

// float32, or int8 x 4
TYPESHARD_COLD inline std::string describe(DLDataType type) {
  constexpr const char* kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  std::string out = type.code < std::size(kinds) ? join({kinds[type.code], type.bits})
                                                 : join({"type code ", type.code, " of ", type.bits, " bits"});
  if (type.lanes != 1) append(out, {" x ", type.lanes});
  return out;
}

TYPESHARD_COLD inline std::string describe(DLDevice device) {
  if (device.device_type == kDLCPU) return "cpu";
  if (device.device_type == kDLCUDA) return join({"cuda:", device.device_id});
  return join({"device type ", static_cast<int>(device.device_type)});
}

template <Device D>
DLDevice device_of(Rank& rank, const CallSite& site) {
  if constexpr (!holds_data<D>) {
    fail_on(rank.index(), site, "typeshard: a dry run has no memory to share; make the tensor with zeros");
  } else if constexpr (std::same_as<D, Cpu>) {
    return {kDLCPU, 0};
  } else {
    return {kDLCUDA, Backend<D>::Loan::device(rank)};
  }
}

// Pinned memory counts as host memory. Managed memory serves any GPU, but not the CPU, which has no stream to wait on.
inline bool can_reach(DLDevice own, DLDevice memory) {
  if (own.device_type == kDLCPU) return memory.device_type == kDLCPU || memory.device_type == kDLCUDAHost;
  return memory.device_type == kDLCUDAManaged || (memory.device_type == kDLCUDA && memory.device_id == own.device_id);
}

// On a GPU, the receiver's stream waits for the owner's now, and the reverse when the result is destroyed.
template <Device D>
Ref<Erased> start_loan([[maybe_unused]] Rank& rank, [[maybe_unused]] void* stream, [[maybe_unused]] bool is_export) {
  if constexpr (holds_data<D> && !std::same_as<D, Cpu>) {
    return Ref<Erased>(new typename Backend<D>::Loan(rank, stream, is_export));
  } else {
    return {};
  }
}

// An array over the memory of `given`. Throws unless that has the device, type and shape of this rank's piece.
[[gnu::noinline]] inline Array borrow_piece(const DeviceMesh& mesh, const Layout& layout, const DLTensor& given,
                                            DLDevice own, Access access, const CallSite& site) {
  const auto refuse = [&](const std::string& text, const std::string& facts) {
    fail_on(mesh.rank().index(), site, "typeshard: " + text, facts);
  };
  if (!can_reach(own, given.device)) {
    refuse("the DLPack tensor is not on this rank's device; move it there first",
           join({"given ", describe(given.device), ", expected ", describe(own)}));
  }
  const DLDataType type = type_of(layout.dtype);
  if (given.dtype.code != type.code || given.dtype.bits != type.bits || given.dtype.lanes != 1) {
    refuse("the DLPack tensor has another element type; convert it first, or name its own type",
           join({"given ", describe(given.dtype), ", expected ", describe(type)}));
  }
  if (given.ndim != layout.dims) {
    require({rule::dimension_count, {{Label::dimensions, given.ndim}, {Label::expected, layout.dims}}}, mesh, site);
  }
  if (given.ndim > 0 && given.shape == nullptr) refuse("the DLPack tensor has dimensions, but a null shape", "");
  const Box box = checked_piece(mesh, layout, given.shape, site);
  std::byte* data = nullptr;
  if (box.count > 0) {
    if (given.data == nullptr) refuse("the DLPack tensor has elements, but a null pointer", "");
    data = static_cast<std::byte*>(given.data) + given.byte_offset;
  }
  const Index alignment = size_of(part_type(layout.dtype));
  if (const auto excess = reinterpret_cast<std::uintptr_t>(data) % to_size(alignment); excess != 0) {
    refuse("the DLPack tensor's address is not a multiple of its element's size; copy it first",
           join({"remainder ", static_cast<Index>(excess), ", element size ", alignment}));
  }
  return borrowed(mesh, layout, box, data, access, site);
}

// `loan` is destroyed first, so the streams are ordered before the producer's deleter runs.
template <ManagedTensor Managed>
struct Imported final : Erased {
  Imported(Owned<Managed> given, Ref<Erased> started) : managed(std::move(given)), loan(std::move(started)) {}

  Owned<Managed> managed;
  Ref<Erased> loan;
};

template <Device D, ManagedTensor Managed>
[[gnu::noinline]] Array import_piece(const TensorSpec& spec, Owned<Managed> managed, const DlpackOptions& options,
                                     const CallSite& site) {
  const Layout layout = checked_layout(spec, site);
  Rank& rank = spec.mesh.rank();
  if (!managed) fail_on(rank.index(), site, "typeshard: the pointer to the DLPack tensor is null");
  const bool is_read_only = is_flagged_read_only(*managed, rank.index(), site) || options.read_only;
  Array x = borrow_piece(spec.mesh, layout, managed->dl_tensor, device_of<D>(rank, site),
                         is_read_only ? Access::read_only : Access::exposed, site);
  const Index* strides = managed->dl_tensor.strides;
  Ref<Erased> loan = start_loan<D>(rank, options.stream, false);
  // Without a deleter, the description need not outlive this call.
  if (managed->deleter == nullptr) managed.reset();
  x->storage->external_owner = Ref<Erased>(new Imported<Managed>(std::move(managed), std::move(loan)));
  if (strides != nullptr) set_strides(*x, strides, site);
  return x;
}

// Holds the storage, not the array: the deleter may run on any thread, but only a rank may free its autograd nodes.
template <ManagedTensor Managed>
struct Exported {
  Managed managed{};
  std::int64_t shape[max_dims] = {};
  std::int64_t strides[max_dims] = {};
  Ref<Storage> storage;
  Ref<Erased> loan;
};

template <Device D, ManagedTensor Managed>
[[gnu::noinline]] Managed* export_piece(const Array& x, const DlpackOptions& options, const CallSite& site) {
  const TensorImpl& node = usable(x, site);
  const DLDevice device = device_of<D>(node.rank(), site);
  const bool can_be_written = node.storage->access != Access::read_only && node.shard == nullptr;
  if (!can_be_written && !options.read_only && std::same_as<Managed, DLManagedTensor>) {
    fail_on(node.rank().index(), site,
            "typeshard: the tensor cannot be written, and a legacy DLManagedTensor has no flag to say so; export a "
            "versioned one or a clone, or promise {.read_only = true}");
  }
  const bool is_read_only = options.read_only || !can_be_written;
  if (!is_read_only) exposed(x, site);

  auto exported = std::make_unique<Exported<Managed>>();
  Index stride = 1;
  for (int d = node.box.dims - 1; d >= 0; --d) {
    exported->shape[d] = node.box.extent[d];
    exported->strides[d] = std::exchange(stride, stride * max(node.box.extent[d], 1));
  }
  exported->storage = node.storage;
  exported->loan = start_loan<D>(node.rank(), options.stream, true);
  Managed& managed = exported->managed;
  set_version_and_flags(managed, is_read_only);
  managed.dl_tensor = {node.box.count > 0 ? node.data : nullptr,
                       device,
                       node.box.dims,
                       type_of(node.layout.dtype),
                       exported->shape,
                       exported->strides,
                       0};
  managed.deleter = [](Managed* self) { delete static_cast<Exported<Managed>*>(self->manager_ctx); };
  managed.manager_ctx = exported.release();
  return &managed;
}

}  // namespace detail::dlpack

/// The tensor of global shape `shape` whose local piece on this rank is the memory of `piece`. It takes ownership of
/// `piece`, even if it throws, and calls the deleter once nothing needs the memory. With a `LocalShape` and no
/// placements, the result is a `LocalTensor`. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S, detail::dlpack::ManagedTensor Managed>
auto from_dlpack(const M& mesh, const S& shape, Managed* piece, const DlpackOptions& options = {},
                 detail::SourceLocation where = {}) {
  detail::RefusalOfStructs<T>::raise();
  using D = typename M::device_type;
  using Inferred = detail::Infer<op::declare<P...>, M, S>;
  [[maybe_unused]] const detail::CallSite site{"from_dlpack", where};
  detail::dlpack::Owned<Managed> owned(piece);
  if constexpr (S::is_local && sizeof...(P) == 0) {
    const detail::TensorSpec spec{detail::alone_in(mesh, site), detail::dtype_of<T>, extents_of(shape), {}};
    return LocalTensor<T, S, D>(detail::dlpack::import_piece<D>(spec, std::move(owned), options, site));
  } else if constexpr (Inferred::ok) {
    const detail::TensorSpec spec{device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape),
                                  detail::packed<Inferred>};
    return typename detail::Build<T, M, Inferred>::type(
        detail::dlpack::import_piece<D>(spec, std::move(owned), options, site));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// This rank's local piece of `x`, as a `DLManagedTensorVersioned`, or as a legacy `DLManagedTensor`. It is the
/// memory of `x.mutable_local()`, or of `x.local()` if it is read-only, and lasts until the consumer calls the deleter:
/// once, on any thread, during the launch or after it. No communication.
template <detail::dlpack::ManagedTensor Managed = detail::dlpack::Newest, detail::AnyTensor X>
[[nodiscard]] Managed* to_dlpack(const X& x, const DlpackOptions& options = {}, detail::SourceLocation where = {}) {
  detail::RefusalOfStructs<typename X::element_type>::raise();
  return detail::dlpack::export_piece<typename X::device_type, Managed>(
      detail::array_for_piece(x, {"to_dlpack", where}), options, {"to_dlpack", where});
}

}  // namespace typeshard

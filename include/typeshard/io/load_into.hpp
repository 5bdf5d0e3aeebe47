// load_into: fills an existing tensor from a stored one that may be fused, transposed, or only a part of it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "typeshard/autograd/node.hpp"
#include "typeshard/io/safetensors.hpp"
#include "typeshard/io/stored_as.hpp"

namespace typeshard {

/// Selects the slice that starts at index `first` of a stored tensor whose `dimension` has `length` indices.
struct StoredWithin {
  int dimension = 0;
  Index first = 0;
  /// `dyn` to load the whole stored tensor.
  Index length = dyn;
};

namespace detail {

// Loads this rank's piece of one stored tensor.
class PieceLoader {
 public:
  using Read = void (*)(const TensorFiles& files, const std::string& name, const Copy& runs, std::byte* out);

  template <Element T>
  static void read_as(const TensorFiles& files, const std::string& name, const Copy& runs, std::byte* out) {
    if constexpr (is_number(dtype_of<T>)) files.read(name, runs_of(runs), reinterpret_cast<T*>(out));
  }

  PieceLoader(TensorImpl& x, const TensorFiles& files, const std::string& name, Read read, const CallSite& site)
      : x_(x), files_(files), name_(name), read_(read), site_(site) {}

  TYPESHARD_COLD void run(const StoredAs& form, const StoredWithin& within) {
    const Box window = stored_window(x_, form, join({"typeshard: ", in_quotes(name_), " cannot be loaded: "}), site_);
    const Copy loops = copy_to_piece(window, form, locate(window, form, within));
    // A rank with an empty piece must throw on a wrong element type, as the other ranks do.
    read_(files_, name_, dense_copy(0), nullptr);
    prepare_write(x_, site_);
    OpScope scope(x_.rank(), site_);
    // For a partial load the name stays out of the lineage, since ranks that hold none of that part may skip the call.
    if (window.count == whole_box(x_.layout).count) {
      scope.add_argument(mix_text(mix_index(0, within.first), name_.c_str()));
    } else {
      scope.add_operand(x_);
    }
    if (loops.size() > 0) transfer(loops);
    if (loops.size() > 0 && scope.wants_data(x_.layout))
      scope.add_data({&x_.mesh, replica_axes(x_.layout)}, digest_, site_);
    scope.finish(x_);
    note_written(x_);
  }

 private:
  static constexpr Index staged_elements = Index{1} << 17;

  struct Location {
    Strides strides;
    Index first = 0;
  };

  // Checks the stored shape, and returns the window's offset and strides in the stored tensor.
  Location locate(const Box& window, const StoredAs& form, const StoredWithin& within) const {
    const StoredTensor& stored = files_.entry(name_);
    std::vector<Index> shape = form.shape;
    if (shape.empty()) shape.assign(window.extent, window.extent + window.dims);
    Location location{row_major_strides(window)};
    if (within.length != dyn) {
      const int d = within.dimension;
      if (d < 0 || d >= std::ssize(shape) || within.first < 0 || within.length < 0 ||
          shape[to_size(d)] > within.length - within.first) {
        throw_tensor_error(stored.file, name_,
                           join({"has no room for ", list_text(shape), " from index ", within.first, " of ",
                                 within.length, " in dimension ", d}));
      }
      const Index own = std::exchange(shape[to_size(d)], within.length);
      if (shape == stored.shape && window.count > 0) {
        const Index inner = product(shape.data(), d + 1, static_cast<int>(shape.size()));
        for (Index& stride : location.strides.at)
          stride = stride >= own * inner ? stride / own * within.length : stride;
        location.first = within.first * inner;
      }
    }
    const bool may_merge = form.shape.empty() && within.length == dyn;
    if (may_merge ? !splits_stored_shape(shape, stored.shape) : shape != stored.shape) throw_shape_error(stored, shape);
    return location;
  }

  // The Copy from the stored tensor to this rank's piece, in the file's order.
  Copy copy_to_piece(const Box& window, const StoredAs& form, const Location& location) const {
    const Strides in_piece = row_major_strides(x_.box);
    Copy loops;
    loops.offset[0] = location.first;
    for (int at = 0; at < window.dims; ++at) {
      const int d = dimension_at(form, at);
      const Index begin = max(window.offset[at], x_.box.offset[d]);
      const Index end = min(window.offset[at] + window.extent[at], x_.box.offset[d] + x_.box.extent[d]);
      if (end <= begin) return dense_copy(0);
      loops.nest(end - begin, {location.strides.at[at], in_piece.at[d]});
      loops.offset[0] += (begin - window.offset[at]) * location.strides.at[at];
      loops.offset[1] += (begin - x_.box.offset[d]) * in_piece.at[d];
    }
    return loops;
  }

  void transfer(const Copy& loops) {
    // `gather` packs the elements in the file's order, and `scatter` copies them from there into the piece.
    Copy gather{.offset = {loops.offset[0], 0}};
    Copy scatter{.offset = {0, loops.offset[1]}};
    for (int d = 0; d < loops.dims; ++d) {
      const Index packed_stride = product(loops.count, d + 1, loops.dims);
      gather.nest(loops.count[d], {loops.stride[d][0], packed_stride});
      scatter.nest(loops.count[d], {packed_stride, loops.stride[d][1]});
    }
    Queue& queue = x_.rank().queue();
    const Index size = x_.element_size();
    if (queue.is_host() && is_one_run(scatter)) {
      read_runs(gather, x_.data + loops.offset[1] * size);
    } else if (loops.size() > staged_elements) {
      transfer_halves(loops);
    } else {
      staging_.resize(to_size(loops.size() * size));
      read_runs(gather, staging_.data());
      const Workspace on_device(x_.rank(), queue.is_host() ? 0 : loops.size() * size, site_);
      if (!queue.is_host()) queue.upload(dense_copy(loops.size()), size, staging_.data(), on_device.data());
      queue.copy(scatter, size, queue.is_host() ? staging_.data() : on_device.data(), x_.data);
    }
  }

  void read_runs(const Copy& runs, std::byte* host) {
    read_(files_, name_, runs, host);
    if (has_replicas(x_.layout)) digest_ = mix(digest_, hash_bytes(host, runs.size() * x_.element_size()));
  }

  void transfer_halves(Copy loops) {
    int d = 0;
    while (loops.count[d] == 1) ++d;
    const Index count = loops.count[d];
    loops.count[d] = count / 2;
    transfer(loops);
    for (int b = 0; b < 2; ++b) loops.offset[b] += loops.count[d] * loops.stride[d][b];
    loops.count[d] = count - count / 2;
    transfer(loops);
  }

  TensorImpl& x_;
  const TensorFiles& files_;
  const std::string& name_;
  Read read_;
  CallSite site_;
  std::vector<std::byte> staging_;
  // Hash of the bytes read so far, by which replicas are compared.
  Digest digest_ = 0;
};

}  // namespace detail

/// Overwrites `x`, or the part of it that `form` selects, with the stored tensor `name`, or the slice of it that
/// `within` selects. Each rank reads only its own piece, or under `fully_shard` its shard, and makes no second copy of
/// it. `x` is Shard or Replicate. No communication.
template <detail::MeshTensor X>
void load_into(const X& x, const TensorFile& files, const std::string& name, const StoredAs& form = {},
               const StoredWithin& within = {}, detail::SourceLocation where = {}) {
  detail::RefusalOfStructs<typename X::element_type>::raise();
  using Loader = detail::PieceLoader;
  const detail::CallSite site{"load_into", where};
  described(array_of(x), site);
  Loader(*detail::autograd::stored(array_of(x)), files_of(files), name, Loader::read_as<typename X::element_type>, site)
      .run(form, within);
}

}  // namespace typeshard

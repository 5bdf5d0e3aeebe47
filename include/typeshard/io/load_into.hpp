// Fills a tensor that already exists from a stored one of another device_mesh: fused, transposed, or only a part.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "typeshard/autograd/node.hpp"
#include "typeshard/io/safetensors.hpp"
#include "typeshard/io/stored_as.hpp"

namespace typeshard {

/// Says that a stored tensor is `length` long in one dimension, and that what is wanted starts at `first` there.
struct StoredWithin {
  int dimension = 0;
  Index first = 0;
  /// `dyn` if all of the stored tensor is wanted.
  Index length = dyn;
};

namespace detail {

// The runs of a copy whose buffer 0 is a stored tensor, and whose buffer 1 is dense.
class StridedRuns {
 public:
  explicit StridedRuns(const Copy& copy) : copy_(copy), outer_(copy.dims - (has_dense_rows(copy) ? 1 : 0)) {}

  Index count() const { return product(copy_.count, 0, outer_); }
  Index length() const { return product(copy_.count, outer_, copy_.dims); }
  Index start(Index run) const { return Cursor<2>(copy_, outer_, run)[0]; }

 private:
  Copy copy_;
  int outer_;
};

// One rank's reading of one stored tensor.
class PieceLoad {
 public:
  using Read = void (*)(const TensorFiles& files, const std::string& name, const StridedRuns& runs, std::byte* out);

  template <Element T>
  static void read_as(const TensorFiles& files, const std::string& name, const StridedRuns& runs, std::byte* out) {
    files.read(name, runs, reinterpret_cast<T*>(out));
  }

  PieceLoad(const Array& x, const TensorFiles& files, const std::string& name, Read read, const CallSite& site)
      : x_(target_of(x, site)), files_(files), name_(name), read_(read), site_(site) {}

  TYPESHARD_COLD void run(const StoredAs& form, const StoredWithin& within) {
    const Box window = stored_window(x_, form, join({"typeshard: ", in_quotes(name_), " cannot be loaded: "}), site_);
    const Copy loops = own_elements(window, form, locate(window, form, within));
    // A rank with an empty piece must refuse a wrong element type like the others.
    read_(files_, name_, StridedRuns(dense_copy(0)), nullptr);
    prepare_write(x_, site_);
    OpScope scope(x_.rank(), site_);
    // Ranks that hold none of a part need not load it.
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

  struct Place {
    Strides strides;
    Index first = 0;
  };

  static TensorImpl& target_of(const Array& x, const CallSite& site) {
    described(x, site);
    return *autograd::stored(x);
  }

  // Where the window lies in the stored tensor.
  Place locate(const Box& window, const StoredAs& form, const StoredWithin& within) const {
    const StoredTensor& stored = files_.entry(name_);
    std::vector<Index> shape = form.shape;
    if (shape.empty()) shape.assign(window.extent, window.extent + window.dims);
    Place place{row_major_strides(window)};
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
        for (Index& stride : place.strides.at) stride = stride >= own * inner ? stride / own * within.length : stride;
        place.first = within.first * inner;
      }
    }
    const bool may_merge = form.shape.empty() && within.length == dyn;
    if (may_merge ? !splits_stored_shape(shape, stored.shape) : shape != stored.shape) {
      throw_tensor_error(stored.file, name_, "has shape " + list_text(stored.shape) + "; expected " + list_text(shape));
    }
    return place;
  }

  // From the stored tensor to this rank's piece, in the order of the file.
  Copy own_elements(const Box& window, const StoredAs& form, const Place& place) const {
    const Strides in_piece = row_major_strides(x_.box);
    Copy loops;
    loops.offset[0] = place.first;
    for (int at = 0; at < window.dims; ++at) {
      const int d = dimension_at(form, at);
      const Index begin = max(window.offset[at], x_.box.offset[d]);
      const Index end = min(window.offset[at] + window.extent[at], x_.box.offset[d] + x_.box.extent[d]);
      if (end <= begin) return dense_copy(0);
      loops.nest(end - begin, {place.strides.at[at], in_piece.at[d]});
      loops.offset[0] += (begin - window.offset[at]) * place.strides.at[at];
      loops.offset[1] += (begin - x_.box.offset[d]) * in_piece.at[d];
    }
    return loops;
  }

  void transfer(const Copy& loops) {
    // `gather` packs the elements as the file orders them, and `scatter` takes them from there.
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
    read_(files_, name_, StridedRuns(runs), host);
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
  // Of what has been read.
  Digest digest_ = 0;
};

}  // namespace detail

/// Overwrites `x`, or the part of it that `form` keeps, with the stored tensor `name`, or the part of that which
/// `within` gives. Each rank reads only its own piece, or under `fully_shard` its shard, and makes no second copy of
/// it. `x` is Shard or Replicate. No communication.
template <detail::MeshTensor X>
void load_into(const X& x, const Safetensors& files, const std::string& name, const StoredAs& form = {},
               const StoredWithin& within = {}, detail::SourceLocation where = {}) {
  detail::PieceLoad(array_of(x), files_of(files), name, detail::PieceLoad::read_as<typename X::element_type>,
                    {"load_into", where})
      .run(form, within);
}

}  // namespace typeshard

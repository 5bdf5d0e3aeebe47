// Lists of parameters whose layouts are chosen at run time, so that trying many of them costs no build time.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "support/expect.hpp"
#include "typeshard/train.hpp"

namespace stock {

using namespace support;
using namespace typeshard;
using detail::Array;
using detail::DeviceMesh;
using detail::shard;

inline const detail::CallSite here{"a test", SourceLocation{}};

using Placements = std::vector<Placement>;

inline Array laid_out(const detail::MeshHandle& mesh, DType dtype, const Dense& whole, const Placements& placements) {
  Layout layout = with_shape(device_mesh_of(mesh).grid().layout, dtype, support::extents_of(whole.shape));
  for (std::size_t a = 0; a < placements.size(); ++a) layout.placement[a] = placements[a];
  renumber(layout);
  return array_from(device_mesh_of(mesh), layout, whole);
}

// Multiples of 1/16 in [-4, 4), which every floating type holds exactly.
inline Dense pattern(const Indices& shape, Index seed) {
  Dense whole{shape, Values(detail::to_size(reference::count_of(shape)))};
  Index position = 0;
  for (double& value : whole.values) value = double(reference::scrambled(seed, position++, 128) - 64) / 16;
  return whole;
}

inline Values piece_of(const Array& x) {
  std::vector<std::byte> host(detail::to_size(x->bytes()));
  x->rank().queue().download(x->data, host.data(), x->bytes());
  return decoded(x->layout.dtype, host.data(), detail::to_size(x->box.count));
}

inline Values expected_piece(const Array& x, const Dense& whole) {
  return piece_on(x->layout, x->mesh.index(), whole).values;
}

// Parameters needs a handle's type only for the gradient rules. Doubles pose as floats, so as not to compile theirs.
template <class T>
using Untyped = Tensor<T, Shape<>, Plane, Replicate, Replicate>;

class Model {
 public:
  const Array& add(const std::string& name, Array x) { return tensors_[name] = std::move(x); }
  const Array& operator[](const std::string& name) const { return tensors_.at(name); }
  const std::map<std::string, Array>& tensors() const { return tensors_; }

  void parameters(Parameters& list) const {
    for (const auto& named : tensors_) {
      Array x = named.second;
      const DType dtype = x->layout.dtype;
      if (dtype == DType::f32 || dtype == DType::f64) {
        list.add(named.first, Untyped<float>(std::move(x)));
      } else if (dtype == DType::bf16) {
        list.add(named.first, Untyped<bf16>(std::move(x)));
      } else if (dtype == DType::f16) {
        list.add(named.first, Untyped<f16>(std::move(x)));
      } else {
        list.buffer(named.first, Untyped<Index>(std::move(x)));
      }
    }
  }

  void set_gradient(const std::string& name, const Dense& whole) const {
    const Array& x = tensors_.at(name);
    detail::autograd::finished_leaf(*x, here).gradient = array_from(x->mesh, x->layout, whole);
  }

  // Of what it has, a pattern that depends on the name and the seed.
  void set_gradients(Index seed) const {
    for (const auto& [name, x] : tensors_) {
      if (is_floating(x->layout.dtype)) set_gradient(name, gradient_for(name, shape_of(x->layout), seed));
    }
  }

  static Dense gradient_for(const std::string& name, const Indices& shape, Index seed) {
    return pattern(shape, 1000 * seed + name[0]);
  }

  std::vector<Values> pieces() const {
    std::vector<Values> all;
    all.reserve(tensors_.size());
    for (const auto& named : tensors_) all.push_back(piece_of(named.second));
    return all;
  }

 private:
  std::map<std::string, Array> tensors_;
};

// Names differ in their first letter.
inline const std::map<std::string, Indices> shapes = {
    {"columns", {3, 5}}, {"experts", {5, 2, 3}}, {"first.stage", {7}}, {"last.stage", {2, 19}}, {"nested", {5, 7}},
    {"replica", {37}},   {"scalar", {}},         {"tied", {5, 3}},     {"void", {0, 3}}};

// Every way in which a parameter can lie: on the whole mesh, on another view of it, on one stage, and on two. The
// stages are the coordinates of dp.
inline Model assortment(const Plane& mesh, DType dtype, Index seed = 0) {
  Model model;
  const auto add = [&](const std::string& name, const detail::MeshHandle& view, const Placements& placements) {
    model.add(name, laid_out(view, dtype, pattern(shapes.at(name), seed + name[0]), placements));
  };
  add("columns", mesh, {{}, shard(1)});
  add("nested", mesh, {shard(0, 1), shard(0)});
  add("replica", mesh, {});
  add("scalar", mesh, {});
  add("void", mesh, {shard(1), shard(0)});
  add("experts", refactor<cp>(mesh, {mesh.size()}), {shard(0)});
  const auto stage = submesh<tp>(mesh);
  if (mesh.coordinate(dp{}) == 0) {
    add("first.stage", stage, {shard(0)});
    add("tied", stage, {shard(0)});
  }
  if (mesh.coordinate(dp{}) == mesh.size(dp{}) - 1) {
    add("last.stage", stage, {});
    add("tied", stage, {shard(1)});
  }
  return model;
}

inline bool is_close(const Values& found, const Values& expected, double tolerance) {
  bool close = found.size() == expected.size();
  for (std::size_t i = 0; close && i < found.size(); ++i) {
    close = std::abs(found[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i]));
  }
  return close;
}

}  // namespace stock

// The typed forms of convolutions and poolings. op_db_test.py compares them with PyTorch.
#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

template <class Dp, class Tp, class T = float>
using Images = Tensor<T, Shape<dyn, dyn, dyn, dyn>, Plane, Dp, Tp>;
using S3 = Shard<3>;

static_assert(!allowed<op::conv2d, Images<R, R>, Images<R, S2>> && !allowed<op::conv2d, Batch<R, R>, Images<R, R>>);
static_assert(!allowed<op::max_pool2d, Images<P, R>> && allowed<op::avg_pool2d, Images<P, S2>>);

// With a padding of 1 and a stride of (2, 1).
Dense convolved(const Dense& x, const Dense& w) {
  return ref::generate({x.shape[0], w.shape[0], (x.shape[2] - 1) / 2 + 1, x.shape[3]}, [&](const Indices& y) {
    double total = 0;
    for (Index tap = 0; tap < 9 * x.shape[1]; ++tap) {
      const Index row = 2 * y[2] + tap / 3 % 3 - 1, column = y[3] + tap % 3 - 1;
      if (row < 0 || row >= x.shape[2] || column < 0 || column >= x.shape[3]) continue;
      total += x.at({y[0], tap / 9, row, column}) * w.at({y[1], tap / 9, tap / 3 % 3, tap % 3});
    }
    return total;
  });
}

TEST_CASE("conv2d is split by batch, by channels or in space") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = ref::sample({2, 3, 5, 3}, 1), w = ref::sample({2, 3, 3, 3}, 2), bias = ref::sample({2}, 3);
    const Conv2dOptions options{.stride = {2, 1}, .padding = 1};
    const auto summed =
        conv2d(place<Images<S0, S1>>(mesh, a), place<Images<R, S1>>(mesh, w), place<Vector<R, R>>(mesh, bias), options);
    expect(typed<Images<S0, P>>(summed), convolved(a, w) + reshape(bias, {2, 1, 1}));
    const auto x = place<Images<S2, S3>>(mesh, a);
    const auto weight = place<Images<R, R>>(mesh, w);
    expect(typed<Images<S2, S3>>(conv2d(x, weight, options)), convolved(a, w), {mesh.size() > 1 ? 1 : 0, any_bytes});
    expect.refusal([&] { conv2d(x, weight, {.groups = 2}); }, {"groups"});
    expect.refusal([&] { conv2d(x, weight, {.dilation = 2}); }, {"larger than the padded input"});
    expect.refusal([&] { conv2d(x, weight, {.stride = 0}); }, {"stride"});
    check_gradients<Images<S2, S3>, Images<R, R>>(
        mesh, {a, w}, [&](const auto& u, const auto& v) { return conv2d(u, v, options); },
        [](const Denses& in) { return convolved(in[0], in[1]); }, 1e-5);
  });
}

TEST_CASE("a convolution in space receives only its halo") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto x = ones<bf16, R, S2>(mesh, Shape<1, 4, 100>{});
    Expect expect(mesh);
    const auto y = conv1d(x, ones<bf16, R, R>(mesh, Shape<1, 4, 5>{}), {.padding = 2});
    expect.exactly(
        y,
        ref::generate({1, 1, 100},
                      [](const Indices& i) { return 4 * double(std::min({Index{5}, i[2] + 3, 102 - i[2]})); }),
        {1, Index{4} * 2 * 2});
  });
}

TEST_CASE("poolings read across the ranks' edges") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a{{1, 1, 5}, {3, -1, 4, 1, -5}};
    const auto x = place<Batch<R, S2>>(mesh, a);
    const Traffic one{mesh.size(tp{}) > 1 ? 1 : 0, any_bytes};
    expect.exactly(max_pool1d(x, {.kernel_size = 2, .ceil_mode = true}), {{1, 1, 3}, {3, 4, -5}}, one);
    expect(avg_pool1d(x, {.kernel_size = 3, .stride = 2, .padding = 1}), {{1, 1, 3}, {2.0 / 3, 4.0 / 3, -4.0 / 3}},
           one);
    expect.exactly(max_pool2d(x, {.kernel_size = {1, 4}, .stride = 1}), {{1, 1, 2}, {4, 4}}, one);
    expect(avg_pool2d(x, {.kernel_size = {1, 5}}), {{1, 1, 1}, {0.4}}, one);
    expect.refusal([&] { max_pool1d(x, {.kernel_size = 2, .padding = 2}); }, {"half the kernel"});
  });
}

}  // namespace

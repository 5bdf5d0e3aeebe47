// Times `linear` on one core against OpenBLAS and oneDNN, on the same memory. Arguments are the numbers of rows.
#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <dnnl.hpp>
#include <exception>
#include <stdexcept>
#include <string>
#include <typeshard/typeshard.hpp>
#include <unordered_map>
#include <vector>

#include "timing.hpp"

namespace {

using namespace typeshard;

struct one : Axis<"one", 1> {};
using Core = Mesh<Cpu, one>;

constexpr int in_features = 1024;
constexpr int out_features = 4096;

float scattered(Index i, Index j) { return static_cast<float>((i * 7919 + j * 104729 + i * j) % 2003 - 1001) / 1001; }

struct Operands {
  int rows;
  const float* x;
  const float* w;
  float* y;
};

void openblas_sgemm(const Operands& o) {
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, o.rows, out_features, in_features, 1, o.x, in_features, o.w,
              in_features, 0, o.y, out_features);
}

void openblas_sgemv(const Operands& o) {
  cblas_sgemv(CblasRowMajor, CblasNoTrans, out_features, in_features, 1, o.w, in_features, o.x, 1, 0, o.y, 1);
}

void onednn_sgemm(const Operands& o) {
  dnnl::sgemm('N', 'T', o.rows, out_features, in_features, 1, o.x, in_features, o.w, in_features, 0, o.y, out_features);
}

// oneDNN's other interface, which generates a kernel for the exact sizes. That happens here, outside the timing.
class OnednnMatmul {
 public:
  explicit OnednnMatmul(const Operands& o) {
    using Tag = dnnl::memory::format_tag;
    const auto wrap = [&](const float* data, Index rows, Index columns, Tag tag) {
      return dnnl::memory({{rows, columns}, dnnl::memory::data_type::f32, tag}, engine_, const_cast<float*>(data));
    };
    const dnnl::memory x = wrap(o.x, o.rows, in_features, Tag::ab);
    const dnnl::memory w = wrap(o.w, in_features, out_features, Tag::ba);
    const dnnl::memory y = wrap(o.y, o.rows, out_features, Tag::ab);
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc description(engine_, x.get_desc(), w.get_desc(), y.get_desc());
#else
    const dnnl::matmul::primitive_desc description(dnnl::matmul::desc(x.get_desc(), w.get_desc(), y.get_desc()),
                                                   engine_);
#endif
    kernel_ = description.impl_info_str();
    matmul_ = dnnl::matmul(description);
    arguments_ = {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, w}, {DNNL_ARG_DST, y}};
  }

  void operator()() {
    matmul_.execute(stream_, arguments_);
    stream_.wait();
  }

  const std::string& kernel() const { return kernel_; }

 private:
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::matmul matmul_;
  std::unordered_map<int, dnnl::memory> arguments_;
  std::string kernel_;
};

void check_agreement(const bench::Work& peer, float* y, const std::vector<float>& ours) {
  std::fill_n(y, ours.size(), NAN);
  peer();
  if (!std::equal(ours.begin(), ours.end(), y, [](float a, float b) { return std::abs(a - b) < 5e-3F; })) {
    throw std::runtime_error("a peer's result differs from ours");
  }
}

void print_heading() {
  const dnnl::version_t* version = dnnl::version();
  std::printf("fp32 weight of %d x %d (out x in), one thread. Times are medians, in ms.\n\n", out_features,
              in_features);
  std::printf("- typeshard: %s kernels\n", detail::cpu::isa_name(detail::cpu::best_isa()));
  std::printf("- %s: %s kernels; at one row, the faster of sgemm and sgemv\n", openblas_get_config(),
              openblas_get_corename());
  std::printf("- oneDNN %d.%d.%d: its matmul kernel is in the last column\n\n", version->major, version->minor,
              version->patch);
  std::puts("| Rows | typeshard | GFLOP/s | OpenBLAS | oneDNN sgemm | oneDNN matmul | Best peer / ours | Kernel |");
  std::puts("|--:|--:|--:|--:|--:|--:|--:|---|");
}

void compare(const Core& mesh, const Tensor<float, Shape<out_features, in_features>, Core, Replicate>& w, int rows) {
  const auto x = tabulate<Replicate>(mesh, Shape<dyn, in_features>{rows}, scattered);
  auto y = linear(x, w);
  const std::vector<float> ours = to_vector(y);
  const Operands operands{rows, x.local().data(), w.local().data(), y.mutable_local().data()};
  OnednnMatmul matmul(operands);

  std::vector<bench::Work> sides{[&] { static_cast<void>(linear(x, w)); }, [&] { onednn_sgemm(operands); },
                                 [&] { matmul(); }, [&] { openblas_sgemm(operands); }};
  if (rows == 1) sides.emplace_back([&] { openblas_sgemv(operands); });
  for (std::size_t peer = 1; peer < sides.size(); ++peer) check_agreement(sides[peer], operands.y, ours);

  const std::vector<double> seconds = bench::median_seconds(sides);
  const double openblas = *std::min_element(seconds.begin() + 3, seconds.end());
  const double best_peer = *std::min_element(seconds.begin() + 1, seconds.end());
  const double flops = 2.0 * rows * in_features * out_features;
  std::printf("| %d | %.3f | %.0f | %.3f | %.3f | %.3f | %.2f | %s |\n", rows, seconds[0] * 1e3,
              flops / seconds[0] * 1e-9, openblas * 1e3, seconds[1] * 1e3, seconds[2] * 1e3, best_peer / seconds[0],
              matmul.kernel().c_str());
  std::fflush(stdout);
}

std::vector<int> parse_rows(int argc, char** argv) {
  if (argc == 1) return {1, 2, 4, 8, 16, 32, 64, 256, 1024};
  std::vector<int> all_rows;
  for (int i = 1; i < argc; ++i) {
    char* end = nullptr;
    const long rows = std::strtol(argv[i], &end, 10);
    if (*end != '\0' || rows < 1 || rows > 65536) throw std::runtime_error("numbers of rows must be from 1 to 65536");
    all_rows.push_back(static_cast<int>(rows));
  }
  return all_rows;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<int> all_rows = parse_rows(argc, argv);
  // OpenMP reads this before main starts, so it is too late to set it here.
  const char* threads = std::getenv("OMP_NUM_THREADS");
  if (threads == nullptr || std::string(threads) != "1") throw std::runtime_error("set OMP_NUM_THREADS=1");
  openblas_set_num_threads(1);
  print_heading();
  launch<Core>([&](Core mesh) {
    const auto w = tabulate<Replicate>(mesh, Shape<out_features, in_features>{}, scattered);
    for (const int rows : all_rows) compare(mesh, w, rows);
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "linear: %s\n", error.what());
  return 1;
}

// Times `linear` and its two backward products on one core, and OpenBLAS and oneDNN on the same memory, for linear.py.
#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <dnnl.hpp>
#include <exception>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <typeshard/typeshard.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core_limits.hpp"
#include "timing.hpp"

namespace {

using namespace typeshard;

struct one : Axis<"one", 1> {};
using Core = Mesh<Cpu, one>;
using Matrix = Tensor<float, Shape<dyn, dyn>, Core, Replicate>;

constexpr int in_features = 1024;
constexpr int out_features = 4096;

Matrix scattered(const Core& mesh, int rows, int columns) {
  return tabulate<Replicate>(mesh, Shape<dyn, dyn>{rows, columns}, [](Index i, Index j) {
    return static_cast<float>((i * 7919 + j * 104729 + i * j) % 2003 - 1001) / 1001;
  });
}

// c [m, n] = a [m, k] times b [k, n], where either may be stored transposed.
struct Sgemm {
  int m, n, k;
  const float* a;
  bool transposed_a;
  const float* b;
  bool transposed_b;
  float* c;

  int lda() const { return transposed_a ? m : k; }
  int ldb() const { return transposed_b ? k : n; }
};

CBLAS_TRANSPOSE transposed_if(bool transposed) { return transposed ? CblasTrans : CblasNoTrans; }

void openblas_sgemm(const Sgemm& p) {
  cblas_sgemm(CblasRowMajor, transposed_if(p.transposed_a), transposed_if(p.transposed_b), p.m, p.n, p.k, 1, p.a,
              p.lda(), p.b, p.ldb(), 0, p.c, p.n);
}

void openblas_sgemv(const Sgemm& p) {
  cblas_sgemv(CblasRowMajor, transposed_if(!p.transposed_b), p.transposed_b ? p.n : p.k, p.ldb(), 1, p.b, p.ldb(), p.a,
              1, 0, p.c, 1);
}

void onednn_sgemm(const Sgemm& p) {
  dnnl::sgemm(p.transposed_a ? 'T' : 'N', p.transposed_b ? 'T' : 'N', p.m, p.n, p.k, 1, p.a, p.lda(), p.b, p.ldb(), 0,
              p.c, p.n);
}

// oneDNN's other interface, which generates a kernel for the exact sizes. That happens here, outside the timing.
bench::Work onednn_matmul(const Sgemm& p) {
  using Tag = dnnl::memory::format_tag;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto wrap = [&](const float* data, Index rows, Index columns, bool transposed) {
    return dnnl::memory({{rows, columns}, dnnl::memory::data_type::f32, transposed ? Tag::ba : Tag::ab}, engine,
                        const_cast<float*>(data));
  };
  const dnnl::memory a = wrap(p.a, p.m, p.k, p.transposed_a);
  const dnnl::memory b = wrap(p.b, p.k, p.n, p.transposed_b);
  const dnnl::memory c = wrap(p.c, p.m, p.n, false);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc description(engine, a.get_desc(), b.get_desc(), c.get_desc());
#else
  const dnnl::matmul::primitive_desc description(dnnl::matmul::desc(a.get_desc(), b.get_desc(), c.get_desc()), engine);
#endif
  const std::unordered_map<int, dnnl::memory> arguments{{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}};
  return [engine, arguments, matmul = dnnl::matmul(description), stream = dnnl::stream(engine)]() mutable {
    matmul.execute(stream, arguments);
    stream.wait();
  };
}

const char* onednn_isa() {
  const auto has = [](dnnl::cpu_isa isa) {
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & static_cast<unsigned>(isa)) ==
           static_cast<unsigned>(isa);
  };
  return has(dnnl::cpu_isa::avx512_core) ? "AVX-512" : has(dnnl::cpu_isa::avx2) ? "AVX2" : "neither AVX2 nor AVX-512";
}

// One product at one number of rows. Each side's backward product follows a forward one, which is not timed.
class Contest {
 public:
  Contest(const Core& mesh, const std::string& product, int rows)
      : x_(scattered(mesh, rows, in_features)),
        w_(scattered(mesh, out_features, in_features)),
        dy_(scattered(mesh, rows, out_features)),
        y_(linear(x_, w_)),
        c_(linear(x_, w_)),
        tracked_(product == "dx"   ? &x_
                 : product == "dw" ? &w_
                                   : nullptr) {
    const float* x = x_.local().data();
    const float* w = w_.local().data();
    const float* dy = dy_.local().data();
    Sgemm p{rows, out_features, in_features, x, false, w, true, nullptr};
    if (tracked_ == &x_) p = {rows, in_features, out_features, dy, false, w, false, nullptr};
    if (tracked_ == &w_) p = {out_features, in_features, rows, dy, true, x, false, nullptr};
    c_ = scattered(mesh, p.m, p.n);
    p.c = c_.mutable_local().data();

    if (tracked_ != nullptr) tracked_->requires_grad();
    add("typeshard", [this] { tracked_ != nullptr ? backward(y_, dy_) : static_cast<void>(linear(x_, w_)); });
    ours_ = to_vector(tracked_ != nullptr ? tracked_->grad() : y_);
    add_peer("OpenBLAS", [p] { openblas_sgemm(p); }, p.c);
    if (p.m == 1) add_peer("OpenBLAS", [p] { openblas_sgemv(p); }, p.c);
    add_peer("oneDNN", [p] { onednn_sgemm(p); }, p.c);
    add_peer("oneDNN", onednn_matmul(p), p.c);
    if (tracked_ == nullptr) add("bf16", [this, narrow = cast<bf16>(w_)] { static_cast<void>(linear(x_, narrow)); });
    add("peak", [flops = 2.0 * rows * in_features * out_features] { bench::multiply_in_registers(flops); });
    add("read", [w] { bench::read_once(w, Index{in_features} * out_features); });
  }

  // Prints the last row of our result, in part, and each side's name and seconds for one call.
  void take_turns(int calls) {
    for (std::size_t i = ours_.size() - 4; i < ours_.size(); ++i) std::printf("%g ", static_cast<double>(ours_[i]));
    // PyTorch's weight has displaced this one, and the side that goes first must not pay for that alone.
    for (int call = 1; call < calls; ++call) time(sides_.back().second);
    for (const auto& side : sides_) {
      std::vector<double> seconds;
      // The first call takes the caches back from the side before.
      for (int call = calls > 1 ? -1 : 0; call < calls; ++call) {
        const double taken = time(side.second);
        if (call >= 0) seconds.push_back(taken);
      }
      std::printf("%s %g ", side.first, bench::median(seconds));
    }
    std::cout << std::endl;  // NOLINT(performance-avoid-endl)
  }

 private:
  double time(const bench::Work& work) {
    if (tracked_ != nullptr) {
      tracked_->zero_grad();
      y_ = linear(x_, w_);
    }
    return bench::seconds_per_call(work, 1);
  }

  void add(const char* name, bench::Work work) {
    time(work);
    sides_.emplace_back(name, std::move(work));
  }

  void add_peer(const char* name, bench::Work work, float* result) {
    std::fill_n(result, ours_.size(), NAN);
    add(name, std::move(work));
    if (!std::equal(ours_.begin(), ours_.end(), result, [](float a, float b) { return std::abs(a - b) < 1e-2F; })) {
      throw std::runtime_error(std::string(name) + "'s result differs from ours");
    }
  }

  Matrix x_, w_, dy_, y_, c_;
  Matrix* tracked_;
  std::vector<float> ours_;
  std::vector<std::pair<const char*, bench::Work>> sides_;
};

}  // namespace

// Each line of input names a product (y, dx or dw), its rows, and the calls of one turn.
int main() try {
  openblas_set_num_threads(1);
  const dnnl::version_t* version = dnnl::version();
  std::printf("typeshard's %s kernels; OpenBLAS %.6s (%s kernels); oneDNN %d.%d.%d (%s)\n",
              detail::cpu::isa_name(detail::cpu::best_isa()), openblas_get_config() + sizeof "OpenBLAS",
              openblas_get_corename(), version->major, version->minor, version->patch, onednn_isa());
  std::fflush(stdout);
  launch<Core>([](Core mesh) {
    std::unique_ptr<Contest> contest;
    std::pair<std::string, int> held;
    std::pair<std::string, int> wanted;
    for (int calls = 0; std::cin >> wanted.first >> wanted.second >> calls;) {
      if (wanted != std::exchange(held, wanted)) contest = std::make_unique<Contest>(mesh, wanted.first, wanted.second);
      contest->take_turns(calls);
    }
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "linear: %s\n", error.what());
  return 1;
}

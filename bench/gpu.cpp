// Our side of gpu.py. It times kernels against bare cuBLASLt, a device copy and bare NCCL, and prints rows of the
// table.
#include <cublasLt.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "gpu_blocks.hpp"
#include "timing.hpp"
#include "typeshard/cuda.hpp"

namespace {

using namespace typeshard;

struct tp : Axis<"tp"> {};
using Line = Mesh<Cuda, tp>;
using Matrix = Shape<dyn, dyn>;

struct Settings {
  // Tiny sizes show only that the program works.
  Index shrink = 1;
  int calls = 20;
  int rounds = 11;
};

template <class Status>
void require(Status status, const char* call) {
  if (status != Status{}) throw Error(std::string(call) + " failed with status " + std::to_string(status));
}

class Bench {
 public:
  Bench(const Line& mesh, const Settings& settings) : mesh_(mesh), settings_(settings), stream_(cuda_stream(mesh)) {}

  void products() const {
    for (const Index rows : {16, 512, 8192}) {
      product<bf16>("bf16", CUDA_R_16BF, size(rows));
      product<float>("float", CUDA_R_32F, size(rows));
    }
  }

  void elementwise() const {
    const auto x = noise<bf16>(size(16384), size(8192));
    const auto other = clone(x);
    const auto floats = cast<float>(x);
    const auto bias = normal<bf16, Replicate>(mesh_, Shape<dyn>{size(8192)}, Key{2});
    const auto pairs = reshape<Replicate>(x, Shape<dyn, 2, dyn>{size(16384), size(8192) / 2});
    const auto ids = ids_below(size(16384), size(16384));
    against_copy("add", x, 3, [&] { x + other; });
    against_copy("add a bias", x, 2, [&] { x + bias; });
    against_copy("silu", x, 2, [&] { silu(x); });
    against_copy("gelu", x, 2, [&] { gelu(x); });
    against_copy("swiglu", x, 1.5, [&] { swiglu(pairs); });
    against_copy("cast to float", x, 3, [&] { cast<float>(x); });
    against_copy("cast from float", x, 3, [&] { cast<bf16>(floats); });
    against_copy("dropout", x, 2, [&] { dropout(x, 0.1, Key{1}); });
    against_copy("embedding", x, 2, [&] { embedding(x, ids); });
    against_copy("transpose", x, 2, [&] { transpose<0, 1>(x); });
    against_copy("transpose of float", x, 4, [&] { transpose<0, 1>(floats); });
    against_copy("sum of columns", x, 1, [&] { sum<0>(x); });
  }

  // The widths of models' hidden states, then those of their vocabularies.
  void rows() const {
    for (const Index width : {768, 2048, 4096, 8192, 50257, 128256}) {
      const Index count = size((Index{1} << 27U) / width);
      const auto x = noise<bf16>(count, size(width));
      const auto weight = normal<bf16, Replicate>(mesh_, Shape<dyn>{size(width)}, Key{2});
      const auto targets = ids_below(size(width), count);
      const std::string of = ", rows of " + std::to_string(width);
      against_copy("softmax" + of, x, 2, [&] { softmax<1>(x); });
      if (width <= 8192) {
        against_copy("rms_norm" + of, x, 2, [&] { rms_norm(x, weight, 1e-5); });
        against_copy("layer_norm" + of, x, 2, [&] { layer_norm(x, weight, weight, 1e-5); });
        against_copy("sum" + of, x, 1, [&] { sum<1>(x); });
      } else {
        against_copy("cross_entropy" + of, x, 1, [&] { cross_entropy(x, targets); });
        against_copy("argmax" + of, x, 1, [&] { argmax<1>(x); });
      }
    }
  }

  // What decoding a token is made of, where the time of one call matters more than bandwidth.
  void latencies() const {
    const auto tiny = noise<float>(8, 8);
    const auto logits = noise<float>(1, size(128256));
    const auto weight = noise<bf16>(size(16384), size(8192));
    const auto heads = normal<bf16, Replicate>(mesh_, Shape<dyn, dyn, dyn>{size(256), size(128), size(128)}, Key{1});
    const auto time = [&](const std::string& name, const bench::Work& work) {
      std::printf("| %s | %.4g | | | | |\n", name.c_str(), seconds({work})[0] * 1e3);
    };
    time("add, 8 by 8", [&] { tiny + tiny; });
    time("linear, 8 by 8", [&] { linear(tiny, tiny); });
    time("argmax, one row of 128256", [&] { argmax<1>(logits); });
    time("top 50, one row of 128256", [&] { top_k<1>(logits, 50); });
    time("matmul, 256 of 128 by 128", [&] { matmul(heads, heads); });
    for (const Index count : {1, 4, 8, 9}) {
      const auto x = noise<float>(count, size(8192));
      time("linear, " + std::to_string(count) + " float rows by bf16", [&] { linear(x, weight); });
    }
  }

#ifndef TYPESHARD_NO_NCCL
  // On these shapes every piece lies as the bare call leaves it.
  void collectives(ncclComm_t comm) const {
    const Index ranks = mesh_.size();
    for (const Index width : {size(1 << 16), size(1 << 23)}) {
      const Shape<dyn, dyn, dyn> shape{ranks, ranks, width};
      const auto pieces = zeros<float, Shard<0>>(mesh_, shape);
      const auto terms = zeros<float, Partial<>>(mesh_, shape);
      const auto out = zeros<float, Replicate>(mesh_, shape);
      const float* from = terms.local().data();
      float* to = out.mutable_local().data();
      const auto piece = static_cast<std::size_t>(ranks * width);
      const auto row = [&](const char* name, const bench::Work& ours, const auto& bare) {
        const std::vector<double> times = seconds({ours, [&] { require(bare(), name); }});
        report(name + (" of " + std::to_string(ranks * ranks * width * 4)) + " bytes", times[0], "NCCL", times[1],
               0.95);
      };
      row(
          "all_gather", [&] { redistribute<Replicate>(pieces); },
          [&] { return ncclAllGather(from, to, piece, ncclFloat32, comm, stream_); });
#if NCCL_VERSION_CODE >= 22800
      row(
          "all_to_all", [&] { redistribute<Shard<1>>(pieces); },
          [&] { return ncclAlltoAll(from, to, static_cast<std::size_t>(width), ncclFloat32, comm, stream_); });
#endif
      row(
          "reduce_scatter", [&] { redistribute<Shard<0>>(terms); },
          [&] { return ncclReduceScatter(from, to, piece, ncclFloat32, ncclSum, comm, stream_); });
      row(
          "all_reduce", [&] { redistribute<Replicate>(terms); },
          [&] {
            return ncclAllReduce(from, to, piece * static_cast<std::size_t>(ranks), ncclFloat32, ncclSum, comm,
                                 stream_);
          });
    }
  }
#endif

 private:
  Index size(Index full) const { return (full + settings_.shrink - 1) / settings_.shrink; }

  template <class T>
  Tensor<T, Matrix, Line, Replicate> noise(Index rows, Index columns) const {
    return normal<T, Replicate>(mesh_, Matrix{rows, columns}, Key{rows});
  }

  // They visit a table's rows in a scattered order.
  Tensor<Index, Shape<dyn>, Line, Replicate> ids_below(Index limit, Index count) const {
    return tabulate<Replicate>(mesh_, Shape<dyn>{count}, [=](Index i) { return i * 7919 % limit; });
  }

  // A copy of x reads it and writes it: two passes. `passes` counts what `work` must read and write in that unit.
  void against_copy(const std::string& name, const Tensor<bf16, Matrix, Line, Replicate>& x, double passes,
                    const bench::Work& work) const {
    const auto target = clone(x);
    bf16* const to = target.mutable_local().data();
    const auto bytes = static_cast<std::size_t>(x.local().size()) * sizeof(bf16);
    const auto copy = [&] {
      require(cudaMemcpyAsync(to, x.local().data(), bytes, cudaMemcpyDeviceToDevice, stream_), "cudaMemcpyAsync");
    };
    const std::vector<double> times = seconds({work, copy});
    report(name, times[0], "copy bandwidth", times[1] * passes / 2, 0.85);
  }

  // Of one call of each side, queued back to back.
  std::vector<double> seconds(const std::vector<bench::Work>& sides) const {
    std::vector<bench::Work> turns;
    turns.reserve(sides.size());
    for (const bench::Work& side : sides) {
      turns.emplace_back([this, &side] {
        for (int call = 0; call < settings_.calls; ++call) side();
        synchronize(mesh_);
      });
    }
    auto times = bench::median_seconds(turns, std::vector<std::int64_t>(sides.size(), 1), settings_.rounds);
    for (double& time : times) time /= settings_.calls;
    return times;
  }

  void report(const std::string& name, double ours, const char* peer, double theirs, double goal) const {
    if (mesh_.rank() != 0) return;
    std::printf("| %s | %.4g | %s | %.4g | %.2f | %.2f |\n", name.c_str(), ours * 1e3, peer, theirs * 1e3,
                theirs / ours, goal);
  }

  // The peer has cuBLASLt's own first choice, with no limit on how it splits sums.
  template <class T>
  void product(const char* name, cudaDataType_t type, Index m) const {
    const Index n = size(8192);
    const Index k = size(4096);
    const auto x = noise<T>(m, k);
    const auto w = noise<T>(n, k);
    const auto y = noise<T>(m, n);
    const std::size_t workspace_bytes = std::size_t{32} << 20U;
    const auto workspace = zeros<float, Replicate>(mesh_, Shape<dyn>{workspace_bytes / sizeof(float)});

    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    const std::int32_t transpose = CUBLAS_OP_T;
    require(cublasLtCreate(&handle), "cublasLtCreate");
    require(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "cublasLtMatmulDescCreate");
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose);
    require(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                                         sizeof workspace_bytes);
    const auto layout = [type](Index rows, Index columns) {
      cublasLtMatrixLayout_t made = nullptr;
      cublasLtMatrixLayoutCreate(&made, type, static_cast<std::uint64_t>(rows), static_cast<std::uint64_t>(columns),
                                 rows);
      return made;
    };
    cublasLtMatrixLayout_t layouts[] = {layout(k, n), layout(k, m), layout(n, m)};
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    require(cublasLtMatmulAlgoGetHeuristic(handle, operation, layouts[0], layouts[1], layouts[2], layouts[2],
                                           preference, 1, &best, &found),
            "cublasLtMatmulAlgoGetHeuristic");

    const float one = 1;
    const float zero = 0;
    const T* const operands[] = {w.local().data(), x.local().data()};
    T* const out = y.mutable_local().data();
    float* const room = workspace.mutable_local().data();
    const auto bare = [&] {
      require(cublasLtMatmul(handle, operation, &one, operands[0], layouts[0], operands[1], layouts[1], &zero, out,
                             layouts[2], out, layouts[2], &best.algo, room, workspace_bytes, stream_),
              "cublasLtMatmul");
    };
    const std::vector<double> times = seconds({[&] { linear(x, w); }, bare});
    report("linear, " + std::to_string(m) + " rows of " + name, times[0], "cuBLASLt", times[1], 0.97);

    for (cublasLtMatrixLayout_t made : layouts) cublasLtMatrixLayoutDestroy(made);
    cublasLtMatmulPreferenceDestroy(preference);
    cublasLtMatmulDescDestroy(operation);
    cublasLtDestroy(handle);
  }

  Line mesh_;
  Settings settings_;
  cudaStream_t stream_;
};

void time_kernels(const Settings& settings) {
  launch<Line>({1}, [&](const Line& mesh) {
    const Bench bench(mesh, settings);
    bench.products();
    bench.elementwise();
    bench.rows();
    bench.latencies();
  });
}

void time_collectives([[maybe_unused]] const Settings& settings) {
#ifdef TYPESHARD_NO_NCCL
  std::puts("| collectives | not measured: built without NCCL | | | | |");
#else
  int gpus = 0;
  require(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  if (gpus < 2) {
    std::puts("| collectives | not measured: they need two GPUs | | | | |");
    return;
  }
  ncclUniqueId id{};
  require(ncclGetUniqueId(&id), "ncclGetUniqueId");
  launch<Line>({2}, [&](const Line& mesh) {
    ncclComm_t comm = nullptr;
    require(ncclCommInitRank(&comm, 2, id, mesh.rank()), "ncclCommInitRank");
    Bench(mesh, settings).collectives(comm);
    ncclCommDestroy(comm);
  });
#endif
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argc == 2 ? argv[1] : "";
  if (mode == "blocks") {
    launch<Line>({1}, [](const Line& mesh) { bench::serve_blocks<tp>(mesh); });
    return 0;
  }
  if (mode != "kernels" && mode != "tiny") throw Error("usage: gpu blocks|kernels|tiny; bench/run gpu starts it");
  const Settings settings = mode == "tiny" ? Settings{512, 1, 1} : Settings{};
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  time_kernels(settings);
  time_collectives(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu: %s\n", error.what());
  return 1;
}

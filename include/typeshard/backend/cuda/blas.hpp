// Row-major matrix products through cuBLASLt, with a plan kept for each kind of problem.
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>
#include <map>

#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/core/kernel.hpp"

namespace typeshard::detail::gpu {

inline void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail({"cuBLASLt failed while ", doing, ": ", cublasLtGetStatusString(status)});
}

// Products of one size, whose results follow each other. Steps count elements, and one of 0 reuses a matrix.
struct Batch {
  Index count = 1, a_step = 0, b_step = 0;

  auto operator<=>(const Batch&) const = default;
};

// c [m, n] = a times b, stored as `right` says, plus a bias of c's type if there is one. No size is 0.
struct Gemm {
  Index m, n, k;
  Transpose right;
  DType input, output;
  const void* a;
  const void* b;
  const void* bias;
  void* c;
  Batch batch{};
  bool accumulate = false;
};

// cuBLASLt is column-major, so it is asked for the transpose of c: that of b, times that of a.
class Blas {
 public:
  static Blas& of(DeviceQueue& queue) { return *queue.blas(); }

  // At the start of a launch, since making a handle may allocate, which a capture forbids.
  TYPESHARD_COLD explicit Blas(DeviceQueue& queue) : queue_(queue) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "starting");
    handle_.reset(handle);
  }

  // False if no algorithm has an epilogue for this bias.
  bool multiply(const Gemm& g) {
    const Plan& plan = plan_for(g);
    if (!plan.is_supported) return false;
    if (g.bias != nullptr) set(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias);
    const float singles[] = {1, g.accumulate ? 1.0F : 0.0F};
    const double doubles[] = {1, g.accumulate ? 1.0 : 0.0};
    const bool is_double = g.input == DType::f64;
    const void* alpha = is_double ? static_cast<const void*>(doubles) : singles;
    const void* beta = is_double ? static_cast<const void*>(doubles + 1) : singles + 1;
    check(cublasLtMatmul(handle_.get(), plan.operation.get(), alpha, g.b, plan.b.get(), g.a, plan.a.get(), beta, g.c,
                         plan.c.get(), g.c, plan.c.get(), &plan.algorithm, queue_.workspace(),
                         DeviceQueue::workspace_bytes, queue_.stream()),
          "multiplying matrices");
    return true;
  }

  // A batch of any count, without a bias.
  void multiply_batch(const Gemm& whole) {
    // A grid's last dimension, which some of cuBLASLt's kernels give to the batch.
    constexpr Index most = 65535;
    for (Index i = 0; i < whole.batch.count; i += most) {
      Gemm part = whole;
      part.batch.count = min(most, whole.batch.count - i);
      part.a = static_cast<const std::byte*>(whole.a) + i * whole.batch.a_step * size_of(whole.input);
      part.b = static_cast<const std::byte*>(whole.b) + i * whole.batch.b_step * size_of(whole.input);
      part.c = static_cast<std::byte*>(whole.c) + i * whole.m * whole.n * size_of(whole.output);
      multiply(part);
    }
  }

 private:
  using Matrix = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Problem {
    Index m, n, k;
    Transpose right;
    DType input, output;
    // Alignments in bytes; 0 for no bias.
    std::uint32_t a, b, c, bias;
    Batch batch;

    auto operator<=>(const Problem&) const = default;
  };

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Matrix a, b, c;
    cublasLtMatmulAlgo_t algorithm{};
    bool is_supported = false;
  };

  // Sizes known only at run time must not make the cache grow without bound.
  static constexpr std::size_t max_plans = 4096;

  // No more than every Allocator promises, so that replicas choose one algorithm wherever their blocks lie.
  static std::uint32_t alignment_of(const void* address, Index step_bytes = 0) {
    std::uint32_t bytes = 64;
    while (!is_aligned(address, bytes) || step_bytes % bytes != 0) bytes /= 2;
    return bytes;
  }

  static cudaDataType_t type_of(DType type) {
    if (type == DType::bf16) return CUDA_R_16BF;
    if (type == DType::f16) return CUDA_R_16F;
    return type == DType::f64 ? CUDA_R_64F : CUDA_R_32F;
  }

  template <class Value>
  static void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, Value value) {
    check(cublasLtMatmulDescSetAttribute(operation, name, static_cast<const void*>(&value), sizeof(Value)),
          "describing a product");
  }

  template <class Value>
  static void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name, Value value) {
    check(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof(Value)), "describing a product");
  }

  template <class Value>
  static void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, Value value) {
    check(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof(Value)), "describing a matrix");
  }

  // The column-major view of dense row-major matrices.
  static Matrix transposed(DType type, Index rows, Index columns, Index count, Index step) {
    cublasLtMatrixLayout_t layout = nullptr;
    check(cublasLtMatrixLayoutCreate(&layout, type_of(type), to_size(columns), to_size(rows), columns),
          "describing a matrix");
    Matrix matrix(layout);
    if (count > 1) {
      set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(count));
      set<std::int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, step);
    }
    return matrix;
  }

  const Plan& plan_for(const Gemm& g) {
    const std::uint32_t a = alignment_of(g.a, g.batch.a_step * size_of(g.input));
    const std::uint32_t b = alignment_of(g.b, g.batch.b_step * size_of(g.input));
    const std::uint32_t c = alignment_of(g.c, g.batch.count > 1 ? g.m * g.n * size_of(g.output) : 0);
    Problem problem{g.m, g.n, g.k, g.right, g.input, g.output, a, b, c, 0, g.batch};
    if (g.bias != nullptr) problem.bias = alignment_of(g.bias);
    if (const auto known = plans_.find(problem); known != plans_.end()) return known->second;
    if (plans_.size() == max_plans) plans_.clear();
    return plans_.emplace(problem, make_plan(problem)).first->second;
  }

  TYPESHARD_COLD Plan make_plan(const Problem& p) const {
    // Its kernel may not be loaded yet.
    await_peer_launches();
    const bool is_double = p.input == DType::f64;
    cublasComputeType_t compute = is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
    if (p.input == DType::f32 && queue_.allows_tf32()) compute = CUBLAS_COMPUTE_32F_FAST_TF32;
    cublasLtMatmulDesc_t operation = nullptr;
    check(cublasLtMatmulDescCreate(&operation, compute, is_double ? CUDA_R_64F : CUDA_R_32F), "describing a product");
    Plan plan;
    plan.operation.reset(operation);
    const bool is_weight = p.right == Transpose::nt;
    set<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, is_weight ? CUBLAS_OP_T : CUBLAS_OP_N);
    const bool is_outer = p.right == Transpose::tn;
    set<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB, is_outer ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (p.bias != 0) {
      set<std::uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      // The heuristic reads only this pointer's alignment, so it gets the least that the plan will serve.
      set<std::uintptr_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    }
    plan.a = transposed(p.input, is_outer ? p.k : p.m, is_outer ? p.m : p.k, p.batch.count, p.batch.a_step);
    plan.b = transposed(p.input, is_weight ? p.n : p.k, is_weight ? p.k : p.n, p.batch.count, p.batch.b_step);
    plan.c = transposed(p.output, p.m, p.n, p.batch.count, p.m * p.n);
    choose_algorithm(p, plan);
    return plan;
  }

  TYPESHARD_COLD void choose_algorithm(const Problem& p, Plan& plan) const {
    cublasLtMatmulPreference_t preference = nullptr;
    check(cublasLtMatmulPreferenceCreate(&preference), "describing a product");
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
    set<std::uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, DeviceQueue::workspace_bytes);
    // The other schemes add the parts of a split sum in the result's type.
    set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, p.b);
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, p.a);
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, p.c);
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, p.c);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_.get(), plan.operation.get(), plan.b.get(), plan.a.get(), plan.c.get(),
                                       plan.c.get(), preference, 1, &best, &found);
    // A bias that it cannot take may also be answered with INVALID_VALUE. Any real fault shows again without the bias.
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && p.bias == 0) check(status, "choosing an algorithm");
    plan.is_supported = status == CUBLAS_STATUS_SUCCESS && found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
    plan.algorithm = best.algo;
    if (!plan.is_supported && p.bias == 0) {
      fail(
          {"cuBLASLt has no algorithm for ", name_of(p.input), " [", p.m, ", ", p.k, "] times [", p.k, ", ", p.n, "]"});
    }
  }

  DeviceQueue& queue_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<Problem, Plan> plans_;
};

}  // namespace typeshard::detail::gpu

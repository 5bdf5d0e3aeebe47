// cuBLASLt's column-major product. Its heuristic takes every liberty that the caller's preferences leave it.
#include <cublasLt.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine.hpp"
#include "typeshard/core/element.hpp"

using namespace doubles;

struct cublasLtContext {
  int device;
};

struct cublasLtMatrixLayoutOpaque_t {
  cudaDataType_t type;
  std::size_t rows, columns, ld;
  std::int32_t batch = 1;
  std::int64_t step = 0;
};

struct cublasLtMatmulDescOpaque_t {
  cublasComputeType_t compute;
  std::int32_t transpose_a = CUBLAS_OP_N;
  std::int32_t transpose_b = CUBLAS_OP_N;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct cublasLtMatmulPreferenceOpaque_t {
  std::uint64_t workspace = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::uint32_t alignments[4] = {256, 256, 256, 256};
};

namespace {

using Layout = cublasLtMatrixLayoutOpaque_t;
using Operation = cublasLtMatmulDescOpaque_t;

// What an algorithm relies on.
struct Algorithm {
  std::uint64_t workspace;
  std::uint32_t alignments[5];
  bool rounds_partial_sums;
  std::size_t m, n, k;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <class Value>
void set(Value& attribute, const void* value, std::size_t bytes) {
  require(bytes == sizeof(Value), "an attribute is given with the wrong size");
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
}

std::size_t size_of(cudaDataType_t type) { return type == CUDA_R_64F ? 8 : (type == CUDA_R_32F ? 4 : 2); }
// Where a matrix of the batch starts, in elements.
std::size_t start_of(const Layout& m, std::int32_t matrix) { return static_cast<std::size_t>(matrix * m.step); }

std::size_t bytes_of(const Layout& m) {
  return (start_of(m, m.batch - 1) + (m.columns - 1) * m.ld + m.rows) * size_of(m.type);
}

std::uint32_t alignment_of(const void* address) {
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(address) | 256U);
}

double read(const void* data, cudaDataType_t type, std::size_t i) {
  if (type == CUDA_R_16BF) return static_cast<const typeshard::bf16*>(data)[i];
  if (type == CUDA_R_16F) return static_cast<const typeshard::f16*>(data)[i];
  return type == CUDA_R_32F ? static_cast<const float*>(data)[i] : static_cast<const double*>(data)[i];
}

void write(void* data, cudaDataType_t type, std::size_t i, double value) {
  if (type == CUDA_R_16BF) static_cast<typeshard::bf16*>(data)[i] = typeshard::bf16(value);
  if (type == CUDA_R_16F) static_cast<typeshard::f16*>(data)[i] = typeshard::f16(value);
  if (type == CUDA_R_32F) static_cast<float*>(data)[i] = static_cast<float>(value);
  if (type == CUDA_R_64F) static_cast<double*>(data)[i] = value;
}

// Returns the contracted size.
std::size_t check_problem(const Operation& op, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
  const bool turns_a = op.transpose_a == CUBLAS_OP_T;
  const bool turns_b = op.transpose_b == CUBLAS_OP_T;
  const std::size_t k = turns_a ? a.rows : a.columns;
  require((turns_a ? a.columns : a.rows) == d.rows && (turns_b ? b.rows : b.columns) == d.columns &&
              (turns_b ? b.columns : b.rows) == k && c.rows == d.rows && c.columns == d.columns,
          "the column-major shapes of a product do not fit");
  require(a.batch == d.batch && b.batch == d.batch && c.batch == d.batch, "the batches of a product differ");
  require(d.batch == 1 || start_of(d, 1) >= d.columns * d.ld, "the results of a batch overlap");
  require(a.type == b.type && c.type == d.type && (d.type == a.type || (size_of(a.type) == 2 && d.type == CUDA_R_32F)),
          "cuBLASLt has no product of these types");
  require((op.compute == CUBLAS_COMPUTE_64F) == (a.type == CUDA_R_64F), "the compute type does not fit the matrices");
  require(op.compute != CUBLAS_COMPUTE_32F_FAST_TF32 || a.type == CUDA_R_32F, "TF32 is for floats");
  return k;
}

struct Product {
  Operation op;
  Algorithm algorithm;
  const void* a;
  Layout a_layout;
  const void* b;
  Layout b_layout;
  void* d;
  Layout d_layout;
  bool adds_to_d = false;

  // The rows of op(A), or the columns of op(B), each dense.
  template <class Sum>
  std::vector<Sum> lines(const void* data, const Layout& layout, std::int32_t matrix, std::size_t count,
                         bool are_columns) const {
    std::vector<Sum> values(count * algorithm.k);
    for (std::size_t i = 0; i < count; ++i) {
      for (std::size_t p = 0; p < algorithm.k; ++p) {
        const std::size_t at = start_of(layout, matrix) + (are_columns ? i * layout.ld + p : p * layout.ld + i);
        auto value = static_cast<Sum>(read(data, layout.type, at));
        if (op.compute == CUBLAS_COMPUTE_32F_FAST_TF32) {
          value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) & 0xffffe000U);
        }
        values[i * algorithm.k + p] = value;
      }
    }
    return values;
  }

  template <class Sum>
  void run(std::int32_t matrix) const {
    const std::size_t k = algorithm.k;
    const std::vector<Sum> rows = lines<Sum>(a, a_layout, matrix, algorithm.m, op.transpose_a == CUBLAS_OP_T);
    const std::vector<Sum> columns = lines<Sum>(b, b_layout, matrix, algorithm.n, op.transpose_b == CUBLAS_OP_N);
    for (std::size_t j = 0; j < algorithm.n; ++j) {
      for (std::size_t i = 0; i < algorithm.m; ++i) {
        const std::size_t at = start_of(d_layout, matrix) + j * d_layout.ld + i;
        Sum total = adds_to_d ? static_cast<Sum>(read(d, d_layout.type, at)) : 0;
        for (std::size_t first = 0; first < k; first += 32) {
          Sum part = 0;
          for (std::size_t p = first; p < k && p < first + 32; ++p) part += rows[i * k + p] * columns[j * k + p];
          total += part;
          if (!algorithm.rounds_partial_sums) continue;
          write(d, d_layout.type, at, total);
          total = static_cast<Sum>(read(d, d_layout.type, at));
        }
        // The bias has the result's type, and one value for each of its rows.
        if (op.epilogue == CUBLASLT_EPILOGUE_BIAS) total += static_cast<Sum>(read(op.bias, d_layout.type, i));
        write(d, d_layout.type, at, total);
      }
    }
  }
};

// Part of the line that cuBLASLt prints for each product at a CUBLASLT_LOG_LEVEL of 2 or more.
void trace(const Product& p) {
  const char* level = std::getenv("CUBLASLT_LOG_LEVEL");
  if (level == nullptr || level[0] < '2') return;
  const auto name = [](cudaDataType_t type) {
    return size_of(type) == 2 ? (type == CUDA_R_16BF ? "16BF" : "16F") : (type == CUDA_R_32F ? "32F" : "64F");
  };
  const Layout &a = p.a_layout, &b = p.b_layout;
  std::printf(
      "[cublasLt][Trace][cublasLtMatmul] Adesc=[type=R_%s rows=%zu cols=%zu] Bdesc=[type=R_%s rows=%zu cols=%zu] "
      "computeDesc=[computeType=COMPUTE_%s]\n",
      name(a.type), a.rows, a.columns, name(b.type), b.rows, b.columns,
      p.op.compute == CUBLAS_COMPUTE_64F ? "64F" : (p.op.compute == CUBLAS_COMPUTE_32F ? "32F" : "32F_FAST_TF32"));
}

template <class T>
cublasStatus_t make(const char* function, T** handle, T object) {
  const Entry entry(function);
  *handle = create(object);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(const char* function, const void* handle) {
  const Entry entry(function);
  release(handle);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "a pretend error"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  const Entry entry(__func__);
  require_no_capture(__func__);
  *handle = create(cublasLtContext{current_device()});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  const Entry entry(__func__);
  require_no_capture(__func__);
  release(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(__func__, layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(__func__, operation); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type, std::uint64_t rows,
                                          std::uint64_t columns, std::int64_t ld) {
  require(rows > 0 && columns > 0, "an empty matrix, of which the documentation promises nothing");
  require(ld >= static_cast<std::int64_t>(rows), "a column-major matrix's leading dimension is less than its rows");
  return make(__func__, layout, {type, rows, columns, static_cast<std::size_t>(ld)});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, std::size_t bytes) {
  const Entry entry(__func__);
  require_live(layout);
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) set(layout->batch, value, bytes);
  if (name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) set(layout->step, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  require(scale == (compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F), "the scale type does not fit");
  return make(__func__, operation, {compute});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              const void* value, std::size_t bytes) {
  const Entry entry(__func__);
  require_live(operation);
  if (name == CUBLASLT_MATMUL_DESC_TRANSA && settings().fault != Fault::no_transpose) {
    set(operation->transpose_a, value, bytes);
  }
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) set(operation->transpose_b, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) set(operation->epilogue, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER) set(operation->bias, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return make(__func__, preference, {});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(__func__, preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* value,
                                                    std::size_t bytes) {
  const Entry entry(__func__);
  require_live(preference);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
    set(preference->workspace, value, bytes);
  } else if (name != CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) {
    set(preference->alignments[name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, bytes);
  } else if (settings().fault != Fault::no_reduction_mask) {
    set(preference->reductions, value, bytes);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  const Entry entry(__func__);
  for (const void* object : std::initializer_list<const void*>{handle, operation, a, b, c, d, preference}) {
    require_live(object);
  }
  require(requested > 0, "no algorithm is asked for");
  const std::size_t k = check_problem(*operation, *a, *b, *c, *d);
  if (operation->epilogue == CUBLASLT_EPILOGUE_BIAS && settings().bias_status != CUBLAS_STATUS_SUCCESS) {
    return settings().bias_status;
  }
  const std::uint32_t* least = preference->alignments;
  const Algorithm algorithm{preference->workspace,
                            {least[0], least[1], least[2], least[3], alignment_of(operation->bias)},
                            (preference->reductions & ~std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) != 0,
                            d->rows,
                            d->columns,
                            k};
  results[0] = {{}, algorithm.workspace, CUBLAS_STATUS_SUCCESS};
  std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream) {
  const Entry entry(__func__);
  for (const void* object :
       std::initializer_list<const void*>{handle, operation, a_layout, b_layout, c_layout, d_layout}) {
    require_live(object);
  }
  const int device = stream_of(stream).device;
  require(device == handle->device && device == current_device(), "cuBLASLt is used on another device than its own");
  Product p{*operation, {}, a, *a_layout, b, *b_layout, d, *d_layout};
  std::memcpy(&p.algorithm, algorithm, sizeof p.algorithm);
  const std::size_t k = check_problem(p.op, *a_layout, *b_layout, *c_layout, *d_layout);
  require(p.algorithm.m == d_layout->rows && p.algorithm.n == d_layout->columns && p.algorithm.k == k,
          "the algorithm was chosen for another problem");
  const cudaDataType_t scale = p.op.compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F;
  p.adds_to_d = read(beta, scale, 0) == 1 && c == d && c_layout == d_layout;
  require(read(alpha, scale, 0) == 1 && (read(beta, scale, 0) == 0 || p.adds_to_d),
          "only an alpha of 1, and a beta of 0 or of 1 in place, are modelled");
  const void* const operands[] = {a, b, c, d, p.op.bias};
  for (int i = 0; i < 5; ++i) {
    require(alignment_of(operands[i]) >= p.algorithm.alignments[i],
            "a matrix is less aligned than the algorithm needs");
  }
  const Layout* const layouts[] = {a_layout, b_layout, c_layout, d_layout};
  for (int i = 0; i < 4; ++i) {
    require(start_of(*layouts[i], 1) * size_of(layouts[i]->type) % p.algorithm.alignments[i] == 0,
            "a later matrix of a batch is less aligned than the algorithm needs");
  }
  require(workspace_bytes >= p.algorithm.workspace && alignment_of(workspace) == 256,
          "the workspace is too small, or not aligned to 256 bytes");
  require(!overlap(d, bytes_of(*d_layout), a, bytes_of(*a_layout)) &&
              !overlap(d, bytes_of(*d_layout), b, bytes_of(*b_layout)),
          "a product overwrites its operand");
  trace(p);
  submit(stream, [p, device, workspace, workspace_bytes] {
    require_memory(p.a, bytes_of(p.a_layout), device);
    require_memory(p.b, bytes_of(p.b_layout), device);
    require_memory(p.d, bytes_of(p.d_layout), device);
    if (p.op.epilogue == CUBLASLT_EPILOGUE_BIAS) {
      require_memory(p.op.bias, p.d_layout.rows * size_of(p.d_layout.type), device);
    }
    if (workspace_bytes > 0) {
      require_memory(workspace, workspace_bytes, device);
      std::memset(workspace, 0xff, std::min<std::size_t>(workspace_bytes, 4096));
    }
    for (std::int32_t i = 0; i < p.d_layout.batch; ++i) {
      p.op.compute == CUBLAS_COMPUTE_64F ? p.run<double>(i) : p.run<float>(i);
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

# The stages that only compile, with each supported compiler.
# shellcheck shell=bash

# Our kernels may not spill registers on any of these.
compile_for_gpus() {
  local targets=() arch
  for arch in 80 90 100; do targets+=(-gencode "arch=compute_$arch,code=sm_$arch"); done
  nvcc -std=c++20 -Iinclude "${targets[@]}" -Werror=all-warnings -Xptxas=-warn-spills \
    "-Xcompiler=-O0$(printf ',%s' "${warnings[@]}")" -c "$1" -o "build/nvcc/${1##*/}.o"
}

link_and_start() { nvcc build/nvcc/*.cu.o -lcublasLt -lnccl -o build/nvcc/program && build/nvcc/program; }

stage_nvcc() {
  use_compiler nvcc || return 0
  rm -rf build/nvcc
  mkdir -p build/nvcc
  sources 'tests/cuda/link/*.cu' | check_each compile_for_gpus
  check "linking with cudart, cuBLASLt and NCCL" link_and_start
}

stage_errors() {
  local compiler cases=()
  need python
  for compiler in "$gcc" "$old_clang" "$new_clang" nvcc; do
    use_compiler "$compiler" || continue
    check "the harness with $compiler" python3 tests/tools/compile_errors_test.py "$compiler"
    if [[ $compiler == "$gcc" ]] && ran tests; then continue; fi
    CXX=$gcc need json
    # nvcc has no precompiled headers, so it gets every fourth mistake here, and all in `gpu_tests`.
    if [[ $compiler == nvcc ]]; then mapfile -t cases < <(sources 'tests/errors/*.cpp' | awk 'NR % 4 == 0'); fi
    record_output "errors with $compiler" python3 tests/tools/compile_errors.py --compiler "$compiler" "${cases[@]}"
  done
}

# What other stages compile with warnings as errors is left out, if they run: `tidy` is clang 19.
stage_compile() {
  local pair compiler apart=(tests/mpi/main.cpp tests/fuzz/targets.cpp)
  use_all_headers
  for pair in "$gcc tests" "$old_clang address" "$new_clang tidy"; do
    compiler=${pair% *}
    use_compiler "$compiler"
    if ! ran "${pair#* }"; then
      { bundles tests 4 'tests/*_test.cpp' ':!tests/cuda'; joined; model_files; sources "${apart[@]}"; }
    elif [[ $compiler == "$gcc" ]]; then
      { joined :!examples/{generate,finetune,dry_run}.cpp; sources tests/fuzz/targets.cpp; }
    elif [[ $compiler == "$old_clang" ]]; then
      { joined; bundles mpi 1 'tests/mpi/*_test.cpp'; sources "${apart[@]}"; }
    fi | check_each compile "$compiler"
  done
  # nvcc gets what a machine with a GPU would give it.
  use_compiler nvcc || return 0
  flags+=(-DTYPESHARD_TEST_CUDA -DTYPESHARD_WITH_CUDA)
  {
    bundles gpu_programs 1 ':(glob)examples/*.cpp' ':!examples/dry_run.cpp' tests/cuda/mpi.cpp bench/gpu.cpp
    bundles gpu_kernels 1 tests/{dry/device,cuda/kernels,cuda/program}_test.cpp
  } | check_each compile nvcc
}

stage_gpu_tests() {
  use_all_headers
  use_compiler nvcc || return 0
  flags+=(-DTYPESHARD_TEST_CUDA)
  bundles gpu 2 tests/{attention,autograd,experts,mxfp8,nn,ops,train,transformer}/'*_test.cpp' \
    'tests/tensor/redistribute*_test.cpp' tests/io/load_test.cpp | check_each compile nvcc
  record_output "all errors with nvcc" python3 tests/tools/compile_errors.py --compiler nvcc
}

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

# The stage `tests` gives every mistake to g++. The other compilers then take a third each, and otherwise all of them.
stage_errors() {
  local compiler cases=() share=0
  need python
  for compiler in "$gcc" "$old_clang" "$new_clang" nvcc; do
    use_compiler "$compiler" || continue
    check "the harness with $compiler" python3 tests/tools/compile_errors_test.py "$compiler"
    if [[ $compiler == "$gcc" ]] && ran tests; then continue; fi
    CXX=$gcc need json
    if ran tests; then mapfile -t cases < <(sources 'tests/errors/*.cpp' | awk -v share=$share 'NR % 3 == share'); fi
    share=$((share + 1))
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
  local left_out=(':!examples/dry_run.cpp')
  if ran gpu_build; then left_out+=(':!examples/custom_op.cpp'); fi
  {
    bundles gpu_programs 1 ':(glob)examples/*.cpp' "${left_out[@]}" tests/cuda/mpi.cpp bench/gpu.cpp
    bundles gpu_kernels 1 tests/{backend/device,nn/parallel,cuda/kernels,cuda/program}_test.cpp
  } | check_each compile nvcc
}

# build_offline PART...: as on a GPU machine, which has no network and gets only the sources and the prepared folder.
build_offline() {
  local copy=$root/build/offline-$stage offline=(unshare --net)
  ((EUID == 0)) || offline+=(--map-root-user)
  CXX=$gcc locked prepare tests/gpu --prepare
  check "the prepared folder is under 20 MB" test "$(du -sk "$prepared" | cut -f 1)" -lt 19500
  check "the prepared folder names no path of this checkout" \
    test -z "$(grep -rlF -e "$deps" -e "$root/build/" "$prepared" || true; find "$prepared" -lname '/*')"
  rm -rf "$copy"
  mkdir -p "$copy"
  { sources; echo "${prepared##*/}"; } | tar -c -T - | tar -x --no-same-owner -C "$copy"
  if ! "${offline[@]}" true; then
    record 0 0 1 "$stage without a network (unshare is not allowed here)"
    offline=()
  fi
  record_output "$stage" "${offline[@]}" env "CXX=$gcc" "PATH=${PATH//"$deps/bin:"/}" "$copy/tests/gpu" --build-only --werror "$@"
}

stage_gpu_build() {
  use_compiler "$gcc"
  use_compiler nvcc || return 0
  build_offline custom_op
}

stage_gpu_tests() {
  use_all_headers
  use_compiler nvcc || return 0
  build_offline
}

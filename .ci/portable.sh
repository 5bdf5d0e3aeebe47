# The stages that check the library in other people's builds: their projects, compilers and processors.
# shellcheck shell=bash

can_use_conda() { has_conda || { record 0 0 1 "$stage (there is no micromamba, mamba or conda)"; return 1; }; }

stage_consumers() {
  use_compiler "$gcc"
  can_use_conda || return 0
  CXX=$gcc record_output consumers tests/consumers/run
}

stage_headers() {
  use_all_headers
  record_output headers python3 tests/tools/headers.py "$gcc" -Wpedantic "${warnings[@]}" "${flags[@]}" "${doubles[@]}"
}

# Every public header that needs no CUDA, and the mistakes' corrected twins, which use most of the library at little cost.
everything() {
  mkdir -p build/bundles
  sources ':(glob)include/typeshard/*.hpp' ':!*/cuda.hpp' | sed 's|^include/\(.*\)|#include <\1>|' > "build/bundles/$stage.cpp"
  python3 tests/tools/compile_errors.py --print-twins >> "build/bundles/$stage.cpp"
  echo "build/bundles/$stage.cpp"
}

# compile_as COMPILER STANDARD FILE
compile_as() { "$1" -fsyntax-only -Wpedantic "${warnings[@]}" "${flags[@]}" "-std=$2" -Itests/errors "$3"; }

# build_and_run PROGRAM COMPILER ARGUMENT...
build_and_run() {
  mkdir -p "${1%/*}"
  "$2" -pthread -Wpedantic "${warnings[@]}" "${flags[@]}" "${@:3}" -o "$1"
  timeout 300 "${emulator[@]}" "$1"
}

stage_newest() {
  local compiler standard emulator=()
  can_use_conda || return 0
  need newest_compilers
  use_all_headers
  for compiler in "${newest[@]}"; do
    "$compiler" --version | sed -n 1p
    if [[ $compiler == g++* ]]; then standard=c++23; else standard=c++20; fi
    check "$compiler $standard" compile_as "$compiler" "$standard" "$(everything)"
    # Some warnings come only from the optimiser.
    check "an MLP by $compiler" build_and_run "build/newest/mlp-$compiler" "$compiler" -std=c++23 -O2 tests/consumers/mlp.cpp
    # Debian 12's doctest includes <ciso646>, at which new libraries warn.
    check "std::mdspan by $compiler" build_and_run "build/newest/mdspan-$compiler" "$compiler" -std=c++23 \
      -Wno-cpp tests/main.cpp tests/interop/mdspan_test.cpp
  done
  CPPFLAGS=-std=c++23 record_output "mistakes with DLPack and std::mdspan" python3 tests/tools/compile_errors.py \
    --compiler "${newest[0]}" tests/interop/errors/*.cpp
}

stage_newest_tests() {
  local compiler
  can_use_conda || return 0
  need newest_compilers
  use_all_headers
  # For doctest, as above.
  flags+=(-Wno-cpp)
  for compiler in "${newest[@]}"; do
    { bundles newest 4 'tests/*_test.cpp' ':!tests/cuda'; joined; model_files; } | check_each compile_as "$compiler" c++23
  done
}

stage_aarch64() {
  local compiler=aarch64-linux-gnu-g++-12 emulator=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
  need aarch64
  CXX=$compiler need doctest json
  use_all_headers
  # Here char is unsigned, and other branches are compiled.
  check "the headers on aarch64" compile_as "$compiler" c++20 "$(everything)"
  mkdir -p build/aarch64
  "$compiler" "${flags[@]}" -c tests/main.cpp -o build/aarch64/main.o
  check "the kernels on aarch64" build_and_run build/aarch64/kernels "$compiler" -O1 build/aarch64/main.o \
    "$(bundles aarch64 1 tests/backend/{gemm,math,simd,team}_test.cpp tests/quant/kernels_test.cpp)"
  check "an MLP on aarch64" build_and_run build/aarch64/mlp "$compiler" tests/consumers/mlp.cpp
}

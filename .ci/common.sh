# The compilers, flags and joined sources that the stages share.
# shellcheck shell=bash

setup=$(dirname "${BASH_SOURCE[0]}")/../.setup
# shellcheck source=../.setup/install.sh
source "$setup/install.sh"
# shellcheck source=../.setup/tally.sh
source "$setup/tally.sh"

model_sources=('examples/lm/*.cpp' 'examples/text/*.cpp')
gcc=g++-12 old_clang=clang++-14 new_clang=clang++-19 newest=(g++-newest clang++-newest)
warnings=(-Wall -Wextra -Wconversion -Wshadow -Werror)
flags=(-std=c++20 -Iinclude -Itests -isystem "$deps/include" -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS)
# With these, a host compiler builds what needs CUDA.
doubles=(-isystem tests/cuda/doubles/include -DTYPESHARD_TEST_CUDA -DTYPESHARD_WITH_CUDA)

# bundles NAME COUNT PATTERN...: joins those test files into COUNT sources, and lists them.
bundles() {
  local files outputs=() i
  mkdir -p build/bundles
  mapfile -t files < <(sources "${@:3}")
  for ((i = 0; i < $2; ++i)); do outputs+=("build/bundles/$1_$i.cpp"); done
  python3 tests/tools/bundle.py "${files[@]}" --output "${outputs[@]}"
  printf '%s\n' "${outputs[@]}"
}

# use_compiler COMPILER: installs it. Only nvcc may be absent, and that is counted as a skip.
use_compiler() {
  if [[ $1 != nvcc ]]; then
    need_program "$1" "${1/clang++/clang}"
  elif ! have nvcc; then
    record 0 0 1 "$stage with nvcc (not installed)"
    return 1
  fi
}

# Adds to $flags what the benchmarks include, so that they can be checked without being built.
use_all_headers() {
  local folder
  need python
  need_program "$gcc" "$gcc"
  CXX=$gcc need doctest json cli11 dlpack text_libraries debian_peers mpi numerical_peers
  for folder in $(mpicxx --showme:incdirs) "$deps"/debian/usr/include{,/*/openblas-pthread}; do
    flags+=(-isystem "$folder")
  done
  flags+=(-DTYPESHARD_WITH_MPI)
}

ran() { [[ " ${stages[*]} " == *" $1 "* ]]; }

compile() {
  if [[ $1 == nvcc ]]; then
    # The line markers that nvcc hands to the host compiler are themselves an extension, so -Wpedantic is left out.
    nvcc -x cu -c -fdevice-syntax-only -Werror=all-warnings "-Xcompiler=-fsyntax-only$(printf ',%s' "${warnings[@]}")" \
      "${flags[@]}" "$2" -o /dev/null
  else
    "$1" -fsyntax-only -Wpedantic "${warnings[@]}" "${flags[@]}" "$2"
  fi
}

# The examples' library as one source, since most of each file's time would go on the JSON parser.
model_files() {
  mkdir -p build/bundles
  sources "${model_sources[@]}" | sed "s|.*|#include \"$root/&\"  // NOLINT(bugprone-suspicious-include)|" > build/bundles/model_files.cpp
  echo build/bundles/model_files.cpp
}

# joined EXCLUSION...: the examples as one source, and the other small programs as another.
joined() {
  bundles examples 1 ':(glob)examples/*.cpp' "$@"
  bundles bench 1 ':(glob)bench/*.cpp' ':!bench/gpu.cpp' tests/text/encode.cpp tests/mpi/jobs.cpp 'tests/consumers/*.cpp'
}

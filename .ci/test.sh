# The stages that build and run tests and examples.
# shellcheck shell=bash

# Each of these three builds has another compiler, so that the code of all three is run at no extra cost.
stage_tests() {
  use_compiler "$gcc"
  need mpi
  need_program ip iproute2
  CXX=$gcc record_output tests tests/run --werror
}

stage_models() {
  use_compiler "$gcc"
  need mpi
  CXX=$gcc record_output models tests/run --werror models
}

# Without the exhaustive cases, and those whose time goes into a reference or into statistics, which would take minutes
# here; `tests/run --sanitize address` runs them.
stage_address() {
  local slow='100 kills*,every pair*,every triple*,a mesh of five*,gemm of the other pairs*,circles hold*'
  slow+=',the gradients of a random program equal*,broken rules are*,a page that has drifted*,each way of sampling*'
  sanitize address "$old_clang" -- "--test-case-exclude=$slow"
}
# The suites in which ranks and their worker threads meet; `tests/run --sanitize thread` runs them all.
stage_thread() { sanitize thread "$new_clang" comm tensor autograd; }

sanitize() {
  use_compiler "$2"
  compgen -G "$("$2" -print-resource-dir)/lib/*/libclang_rt.asan*" > /dev/null || system_install "libclang-rt-${2##*-}-dev"
  CXX=$2 record_output "$1" tests/run --werror --sanitize "$1" "${@:3}"
}

# Only one of the processes may print.
example_on_mpi() {
  local output
  output=$(timeout 120 mpirun -n 3 "build/${1%.cpp}") || return
  echo "$output"
  [[ -n $output && -z $(sort <<< "$output" | uniq -c | awk '$1 == 3 && NF > 1') ]]
}

stage_examples() {
  use_compiler "$gcc"
  need mpi
  # The suites 'programs' and 'models' run these four, which need a model.
  local plain=(':(glob)examples/*.cpp' :!examples/{generate,finetune,dry_run,encode}.cpp)
  sources "${plain[@]}" | CXX=$gcc check_each examples/run
  sources "${plain[@]}" | check_each example_on_mpi
  sources "${plain[@]}" | sed 's|^|build/|; s|\.cpp$||' | check_each python3 -B tests/tools/command_lines_test.py
}

stage_cuda() {
  use_compiler "$gcc"
  need python mpi
  check "the runner of tests/gpu" python3 -B tests/tools/gpu_runner_test.py
  CXX=$gcc record_output cuda tests/gpu --doubles --werror
}

# The stages that run linters.
# shellcheck shell=bash

stage_format() {
  need_program clang-format-19 clang-format-19
  local files
  mapfile -t files < <(sources '*.hpp' '*.h' '*.cpp' '*.cuh' '*.cu')
  check clang-format clang-format-19 --dry-run --Werror "${files[@]}"
}

stage_python() {
  local files
  need python
  locked install pip_install linters ruff==0.17.8 mypy==2.5.0
  check "ruff check" "$deps/linters/bin/ruff" check .
  check "ruff format" "$deps/linters/bin/ruff" format --diff .
  mapfile -t files < <(sources '*.py' ':!*_test.py')
  check mypy env PYTHONPATH="$deps/linters" python3 -m mypy --strict "${files[@]}"
}

stage_shell() {
  need_program shellcheck shellcheck
  sources '*.sh' '*/run' tests/gpu ':!.ci' | check_each shellcheck
  # Its parts share variables, so they are checked as one.
  check "shellcheck .ci" shellcheck --check-sourced .ci/run
}

picture_is_current() {
  "$gcc" "${warnings[@]}" "${flags[@]}" -pthread tests/tools/layout_picture.cpp -o build/layout_picture &&
    build/layout_picture | diff docs/layout.svg -
}

stage_docs() {
  need python
  use_compiler "$gcc"
  CXX=$gcc need json mpi
  check docs/errors.md python3 tests/tools/errors_page.py --check
  check "the interface's checker" python3 tests/tools/interface_test.py
  check "docs/layout.svg is what build/layout_picture writes" picture_is_current
  check "the manual's checker" python3 tests/tools/docs_test.py
  check "the benchmarks' report" python3 tests/tools/report_test.py
  CXX=$gcc record_output docs python3 tests/tools/docs.py
}

tidy() {
  local extra=(-Itests/errors)
  if [[ $1 == tests/cuda/* || $1 == build/bundles/cuda* || $1 == bench/gpu.cpp ]]; then extra=("${doubles[@]}"); fi
  clang-tidy-19 --quiet --config-file=.clang-tidy "$1" -- -Wpedantic "${warnings[@]}" "${flags[@]}" "${extra[@]}"
}

stage_tidy() {
  need_program clang-tidy-19 clang-tidy-19
  need python
  use_all_headers
  mkdir -p build
  python3 tests/tools/compile_errors.py --print-twins > build/twins.cpp
  {
    bundles tests 4 'tests/*_test.cpp' ':!tests/cuda'
    joined
    bundles cuda 1 'tests/cuda/*_test.cpp'
    model_files
    sources bench/gpu.cpp 'tests/*.cpp' ':!tests/*_test.cpp' :!tests/{errors,interop/errors,docs,consumers,text/encode.cpp,mpi/jobs.cpp}
    echo build/twins.cpp
  } | check_each tidy
}

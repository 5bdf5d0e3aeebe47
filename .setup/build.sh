# Keeps one Meson build folder for each purpose and compiler, and builds targets in it.
# shellcheck shell=bash

# shellcheck source=install.sh
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"

# configure PURPOSE OPTION...: sets $build to a folder that is configured with these options and today's source files.
configure() {
  local compiler
  need compiler python meson ninja
  compiler=$(compiler_command)
  compiler=${compiler##*/}
  build=$root/build/$1-${compiler//[^[:alnum:]+.-]/_}
  locked "${build##*/}" refresh_configuration "-Dextra_headers=$deps/include" \
    ${TYPESHARD_NCCL:+"-Dnccl_prefix=$TYPESHARD_NCCL"} "${@:2}"
}

need_test_libraries() { need compiler doctest json cli11 dlpack text_libraries; }

# configure_tests PURPOSE WERROR OPTION...
configure_tests() {
  local purpose=$1
  if $2; then purpose+=-werror; fi
  need_test_libraries
  configure "$purpose" -Dtests=true "-Dwerror=$2" "${@:3}"
}

refresh_configuration() {
  local settings files
  # Meson reads the environment only in a new folder, and lists source files only when it configures.
  settings="$root $* $(compiler_command) ${CPPFLAGS:-} ${CXXFLAGS:-} ${LDFLAGS:-}"
  settings+=" $(command -v meson ninja nvcc "${MPICXX:-mpicxx}" || true)"
  files=$(find "$root"/{tests,examples,bench} -name '*.cpp' -not -path '*/errors/*' | sort)
  if [[ -f $build/settings.stamp && $(< "$build/settings.stamp") == "$settings" ]]; then
    [[ $(< "$build/files.stamp") == "$files" ]] && return
    set -- --reconfigure
  else
    rm -rf "$build"
  fi
  say "configuring $build"
  mkdir -p "$build"
  if ! CXX=$(compiler_command) meson setup "$@" "$build" "$root" > "$build/setup.log" 2>&1; then
    cat "$build/setup.log" >&2
    return 1
  fi
  echo "$files" > "$build/files.stamp"
  echo "$settings" > "$build/settings.stamp"
}

# build_targets NINJA_ARGUMENT...
build_targets() {
  is_built "$@" || locked "${build##*/}" ninja -C "$build" -j "$TYPESHARD_JOBS" "$@" >&2
}

is_built() { [[ $(locked "${build##*/}" ninja -C "$build" -n "$@" 2> /dev/null) == *"no work to do"* ]]; }

has_target() { [[ $(ninja -C "$build" -t targets all) == *"$1":* ]]; }

has_gpu() { compgen -G '/dev/nvidia[0-9]*' > /dev/null || [[ $(nvidia-smi -L 2> /dev/null) == GPU* ]]; }

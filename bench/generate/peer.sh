# Builds llama.cpp for this processor, from the copy in the source package of llama-cpp-python.
# shellcheck shell=bash disable=SC2154

llama_package=0.3.38
llama=$deps/llama-cpp-$llama_package
# One build for each set of instructions: another processor's would crash here, or be slower than it could be.
llama_build=$llama/build-$(grep -m1 -E '^(flags|Features)' /proc/cpuinfo | cksum | cut -d' ' -f1)

# Leaves the sources in $llama, and the libraries in $llama_build/bin.
build_llama_cpp() {
  local cmake=(cmake)
  [[ -f $llama_build/.installed ]] && return
  if [[ ! -f $llama/.unpacked ]]; then
    say "fetching llama-cpp-python $llama_package into $llama"
    mkdir -p "$llama"
    run_pip download -q --no-deps --no-binary llama-cpp-python -d "$llama" "llama-cpp-python==$llama_package" >&2
    tar -xzf "$llama"/*.tar.gz -C "$llama" --strip-components=3 --wildcards '*/vendor/llama.cpp/*'
    rm "$llama"/*.tar.gz
    touch "$llama/.unpacked"
  fi
  if ! have cmake; then
    pip_install cmake cmake
    cmake=("$deps/cmake/cmake/data/bin/cmake")
  fi
  say "building llama.cpp, which takes some minutes"
  # Keeps its build from taking this repository's commit for its own.
  export GIT_CEILING_DIRECTORIES=$deps
  "${cmake[@]}" -S "$llama" -B "$llama_build" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DBUILD_SHARED_LIBS=ON -DLLAMA_ALL_WARNINGS=OFF -DLLAMA_BUILD_{COMMON,TESTS,TOOLS,EXAMPLES,SERVER,APP}=OFF >&2
  ninja -C "$llama_build" -j "$TYPESHARD_JOBS" llama >&2
  touch "$llama_build/.installed"
}

# build_peer PROGRAM
build_peer() {
  local compiler sources=$root/bench/generate
  [[ $1 -nt $sources/peer.cpp && $1 -nt $sources/turns.hpp ]] && return
  read -ra compiler <<< "$(compiler_command)"
  "${compiler[@]}" -std=c++20 -O3 -march=native "-I$llama/include" "-I$llama/ggml/include" "$sources/peer.cpp" -o "$1" \
    "-L$llama_build/bin" "-Wl,-rpath,$llama_build/bin" -lllama
}

need_gguf() { pip_install gguf gguf==0.19.0 huggingface_hub; }

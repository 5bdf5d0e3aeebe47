# Sets up the builds of tests/gpu and `bench/run gpu`, and gathers what they need for a machine with no network.
# shellcheck shell=bash

# shellcheck source=../.setup/build.sh
source "$(dirname "${BASH_SOURCE[0]}")/build.sh"

# configure_gpu nvcc|doubles WERROR: sets $build.
configure_gpu() {
  local arch=sm_90 capabilities
  if [[ $1 == doubles ]]; then
    # The folder of tests/run, with which much is shared.
    configure_tests tests "$2" -Doptimization=1
    return
  fi
  have nvcc || [[ -x /usr/local/cuda/bin/nvcc ]] || die "nvcc was not found; add the CUDA toolkit's bin folder to PATH"
  if has_gpu; then
    # Named where it can be, so that on an H100 what --build-only built without one is used as it is.
    capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -u) || true
    if [[ $capabilities =~ ^[0-9]+\.[0-9]$ ]]; then arch=sm_${capabilities/./}; else arch=native; fi
  fi
  # Each further bundle compiles the kernels again, which pays only on a core that would otherwise be idle.
  configure_tests gpu "$2" -Doptimization=0 -Dcuda=enabled "-Dgpu_arch=$arch" \
    "-Dgpu_bundles=$((TYPESHARD_JOBS < 4 ? 2 : TYPESHARD_JOBS > 16 ? 8 : TYPESHARD_JOBS / 2))"
}

# gpu_benchmarks nvcc|doubles ARGUMENT...: the PyTorch that these scripts install has no CUDA, so it serves only the doubles.
gpu_benchmarks() {
  local python=(python3)
  if [[ $1 == doubles && -f $deps/conda-torch/.installed ]]; then python=("$deps/conda-torch/bin/python" -s); fi
  "${python[@]}" -B "$root/bench/gpu.py" "${@:2}"
}

# Fills $prepared. It is replaced only once the new one is whole.
prepare_offline() {
  local work=$root/build/preparing
  local fresh=$work/${prepared##*/}
  need compiler python
  rm -rf "$work"
  mkdir -p "$fresh"/{bin,meson} "$work/lib"
  cp -RP "$deps/include" "$work"
  if [[ -d $deps/lib ]]; then cp -RP "$deps/lib" "$work"; fi
  deps=$work prepared=$fresh uses_system=false need_test_libraries
  { deps=$work pip_install meson 'meson>=1.4' && deps=$work pip_install ninja ninja; } ||
    die "Meson and Ninja could not be downloaded; --prepare needs a network"
  mv "$work"/{include,lib} "$fresh"
  mv "$work/meson/mesonbuild" "$fresh/meson"
  mv "$work/ninja/bin/ninja" "$fresh/bin"
  # pip's own launcher names this machine's Python.
  printf 'import sys\n\nfrom mesonbuild.mesonmain import main\n\nsys.exit(main())\n' > "$fresh/meson/meson.py"
  uname -m > "$fresh/processor"
  rm -rf "$prepared"
  mv "$fresh" "$prepared"
  rm -rf "$work"
  say "prepared $prepared ($(du -sh "$prepared" | cut -f 1)); copy it with the checkout"
}

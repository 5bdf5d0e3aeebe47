# Finds the tools and headers that the run scripts need, and installs those that are missing.
# shellcheck shell=bash
#
# Whatever can work from a private folder goes into .deps, for root too, so that the system stays as it was.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
deps=$root/.deps
# What `tests/gpu --prepare` gathered, for a machine with no network. It is tried before any download.
prepared=$root/gpu-deps
# False while that is gathered, since the other machine's system may have less than this one's.
uses_system=true
PATH=$deps/bin:$PATH
export PYTHONPYCACHEPREFIX=$deps/pycache
export TYPESHARD_JOBS=${TYPESHARD_JOBS:-$(nproc 2> /dev/null || getconf _NPROCESSORS_ONLN)}

say() { printf 'typeshard: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" > /dev/null; }

# sources PATTERN...: the files that git tracks or would track. Call it in $root.
sources() {
  local file
  git -c safe.directory="$root" ls-files --cached --others --exclude-standard -- "$@" | sort -u | while read -r file; do
    if [[ -f $file ]]; then echo "$file"; fi
  done
}

# locked NAME COMMAND...: runs COMMAND in a subshell, once no other script holds NAME.
locked() {
  mkdir -p "$deps/locks" "$deps/bin" "$deps/include" || die "cannot write to $root; copy the project to a folder of yours"
  (
    if have flock; then flock 9; fi
    "${@:2}"
  ) 9> "$deps/locks/$1"
}

# link_program NAME COMMAND...: puts NAME on these scripts' PATH.
link_program() {
  printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "${@:2}")" > "$deps/bin/$1"
  chmod +x "$deps/bin/$1"
  hash -r
}

# system_install PACKAGE...: for compilers and servers, which do not work from a private folder.
system_install() { locked apt install_with_apt "$@"; }

install_with_apt() {
  local as_root=()
  have apt-get || return 1
  if [[ $EUID != 0 ]]; then
    { have sudo && sudo -n true 2> /dev/null; } || return 1
    as_root=(sudo -n)
  fi
  say "installing $* on this system with apt-get"
  "${as_root[@]}" apt-get -qq update >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install "$@" >&2
}

# debian_unpack PACKAGE...: unpacks the packages, and whatever of their dependencies the system lacks, in .deps/debian.
debian_unpack() {
  { have apt-get && have dpkg-deb; } || return 1
  say "unpacking the Debian package $* in $deps/debian"
  local archive state=$deps/apt
  local apt=(apt-get -qq -o "Dir::Cache=$state" -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
  local fetch=(install -y --download-only --reinstall --no-install-recommends "$@")
  mkdir -p "$state/archives/partial" "$state/lists/partial" "$deps/debian"
  if ! { "${apt[@]}" "${fetch[@]}" && compgen -G "$state/archives/*.deb"; } > /dev/null 2>&1; then
    # The system's package lists are absent or stale, and only root could refresh those.
    apt+=(-o "Dir::State::Lists=$state/lists")
    "${apt[@]}" update > "$state/log" 2>&1 || true
    "${apt[@]}" "${fetch[@]}" >> "$state/log" 2>&1 || { cat "$state/log" >&2; return 1; }
  fi
  for archive in "$state"/archives/*.deb; do
    dpkg-deb -x "$archive" "$deps/debian" || return 1
    rm "$archive"
  done
}

has_conda() { have micromamba || have mamba || have conda; }

# conda_install FOLDER PACKAGE...: makes the environment .deps/FOLDER from conda-forge.
conda_install() {
  local conda
  for conda in micromamba mamba conda; do
    have "$conda" || continue
    say "installing ${*:2} from conda-forge in $deps/$1"
    "$conda" create -q -y -p "$deps/$1" --override-channels -c conda-forge "${@:2}" >&2 && return
    rm -rf "${deps:?}/$1"
  done
  return 1
}

run_pip() {
  local wheel
  if python3 -m pip --version > /dev/null 2>&1; then
    python3 -m pip "$@"
  elif wheel=$(compgen -G "$deps/debian/usr/share/python-wheels/pip-*.whl" || {
    debian_unpack python3-pip-whl && compgen -G "$deps/debian/usr/share/python-wheels/pip-*.whl"
  }); then
    python3 "${wheel##*$'\n'}/pip" "$@"
  else
    say "python3 has no pip"
    return 1
  fi
}

# pip_install FOLDER REQUIREMENT...: fills .deps/FOLDER, for use on PYTHONPATH. This needs no venv module.
pip_install() {
  local target=$deps/$1 wanted
  wanted="$(python3 -V) ${*:2}"
  [[ -f $target/.installed && $(< "$target/.installed") == "$wanted" ]] && return
  say "installing ${*:2} with pip in $target"
  rm -rf "$target"
  PIP_USER=0 PIP_REQUIRE_VIRTUALENV=0 PIP_ROOT_USER_ACTION=ignore \
    run_pip install -q --disable-pip-version-check --no-compile --no-warn-conflicts --target "$target" "${@:2}" >&2 &&
    echo "$wanted" > "$target/.installed"
}

# need_program PROGRAM PACKAGE...: for a program that only the system's package manager can install.
need_program() {
  have "$1" || system_install "${@:2}" || die "$1 is missing, and installing it needs root (Debian: apt-get install ${*:2})"
}

python_works() { python3 -c 'import sys, json, ssl; sys.exit(sys.version_info < (3, 9))' 2> /dev/null; }

need_python() {
  python_works && return
  if debian_unpack python3; then
    local libraries=("$deps"/debian/{usr/,}lib/*-linux-gnu*)
    link_program python3 env "LD_LIBRARY_PATH=$(IFS=:; echo "${libraries[*]}")" "$deps/debian/usr/bin/python3"
    python_works && return
  fi
  conda_install conda-python python pip && link_program python3 "$deps/conda-python/bin/python3"
  python_works || die "Python 3.9 or later is missing and could not be installed"
}

need_compiler() {
  local compiler
  if [[ -n ${CXX:-} ]]; then
    have "${CXX%% *}" || die "CXX names $CXX, which is not on PATH"
    return
  fi
  for compiler in c++ g++ clang++; do
    have "$compiler" && return
  done
  system_install g++ && return
  conda_install conda-compiler gxx && link_program c++ env "PATH=$deps/conda-compiler/bin:$PATH" g++ && return
  die "no C++ compiler was found; install g++ 12 or clang 14, or later, or set CXX"
}

# is_prepared FILE: whether the prepared folder has FILE, and so a program or library, which must be for this processor.
is_prepared() {
  [[ -e $prepared/$1 ]] || return 1
  [[ $(< "$prepared/processor") == "$(uname -m)" ]] ||
    die "$prepared is for $(< "$prepared/processor"), not $(uname -m); remove it, or prepare it on such a processor"
}

meson_works() { have meson && meson --version 2> /dev/null | awk -F. '{ new = $1 > 1 || ($1 == 1 && $2 >= 4) } END { exit !new }'; }

need_meson() {
  meson_works && return
  rm -f "$deps/meson/.installed"
  if [[ -f $prepared/meson/meson.py ]]; then
    link_program meson python3 "$prepared/meson/meson.py"
  elif pip_install meson 'meson>=1.4'; then
    # Ninja calls Meson again by its path. From this folder the script finds its package without PYTHONPATH.
    cp "$deps/meson/bin/meson" "$deps/meson/meson.py"
    link_program meson python3 "$deps/meson/meson.py"
  elif conda_install conda-meson 'meson>=1.4'; then
    link_program meson "$deps/conda-meson/bin/meson"
  fi
  meson_works || die "Meson 1.4 or later is missing and could not be installed"
}

need_ninja() {
  ninja --version > /dev/null 2>&1 && return
  if is_prepared bin/ninja; then
    link_program ninja "$prepared/bin/ninja"
  elif pip_install ninja ninja; then
    link_program ninja "$deps/ninja/bin/ninja"
  elif debian_unpack ninja-build; then
    link_program ninja "$deps/debian/usr/bin/ninja"
  elif conda_install conda-ninja ninja; then
    link_program ninja "$deps/conda-ninja/bin/ninja"
  fi
  ninja --version > /dev/null 2>&1 || die "Ninja is missing and could not be installed"
}

# The compiler as a command line: CXX may carry a launcher or flags.
compiler_command() { echo "${CXX:-$(for name in c++ g++ clang++; do have $name && echo $name && break; done)}"; }

# need_header FOLDER/FILE DEBIAN_PACKAGE CONDA_PACKAGE: a header-only library, on the system or in .deps/include.
need_header() {
  local compiler source
  [[ -f $deps/include/$1 ]] && return
  read -ra compiler <<< "$(compiler_command) ${CPPFLAGS:-} ${CXXFLAGS:-}"
  $uses_system && printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    "${compiler[@]}" -x c++ -E - > /dev/null 2>&1 && return
  if [[ -f $prepared/include/$1 ]]; then
    source=$prepared/include
  elif debian_unpack "$2"; then
    source=$deps/debian/usr/include
  elif conda_install "conda-$3" "$3"; then
    source=$deps/conda-$3/include
  else
    die "<$1> is missing and could not be installed; install $3 and add its folder to CPLUS_INCLUDE_PATH"
  fi
  cp -R "$source/${1%%/*}" "$deps/include/"
}

need_doctest() { need_header doctest/doctest.h doctest-dev doctest; }
need_json() { need_header nlohmann/json.hpp nlohmann-json3-dev nlohmann_json; }
need_cli11() { need_header CLI/CLI.hpp libcli11-dev cli11; }

# Debian 12's has no versioned tensors, so conda-forge's comes first.
need_dlpack() {
  if [[ ! -d $deps/include/dlpack && ! -d $prepared/include/dlpack ]] && conda_install conda-dlpack --no-deps 'dlpack>=1'; then
    cp -R "$deps/conda-dlpack/include/dlpack" "$deps/include/"
  fi
  need_header dlpack/dlpack.h libdlpack-dev dlpack
}

# need_library NAME HEADER DEBIAN_PACKAGES CONDA_PACKAGE: a C library, on the system or in .deps/include and .deps/lib.
need_library() {
  local compiler source files packages
  read -ra packages <<< "$3"
  [[ -f $deps/include/$2 ]] && return
  read -ra compiler <<< "$(compiler_command) ${CPPFLAGS:-} ${CXXFLAGS:-} ${LDFLAGS:-}"
  $uses_system && printf '#if !__has_include(<%s>)\n#error\n#endif\nint main() {}\n' "$2" |
    "${compiler[@]}" -x c++ - "-l$1" -o "$deps/locks/probe" > /dev/null 2>&1 && return
  if is_prepared "include/$2"; then
    source=$prepared files=("$source/lib/lib$1".*)
  elif debian_unpack "${packages[@]}"; then
    source=$deps/debian/usr files=("$source"/lib/*/"lib$1.a")
    [[ -f ${files[0]} ]] || files=("$source"/lib/*/"lib$1.so"*)
  elif conda_install "conda-$4" "$4"; then
    source=$deps/conda-$4 files=("$source/lib/lib$1".*)
  else
    die "lib$1 is missing and could not be installed; install it (Debian: apt-get install $3)"
  fi
  copy_library "$source/include/$2" "${files[@]}"
}

# copy_library HEADER FILE...: the header comes last, since it marks the library as installed.
copy_library() { mkdir -p "$deps/lib" && cp "${@:2}" "$deps/lib/" && cp "$1" "$deps/include/"; }

# Debian 12's knows only Unicode 14, and the `tokenizers` package knows 16, so conda-forge's comes first.
need_oniguruma() {
  local folder=$deps/conda-oniguruma
  if [[ ! -f $deps/include/oniguruma.h && ! -f $prepared/include/oniguruma.h ]] &&
    conda_install conda-oniguruma --no-deps 'oniguruma>=6.9.10'; then
    copy_library "$folder/include/oniguruma.h" "$folder"/lib/libonig.*
  fi
  need_library onig oniguruma.h 'libonig-dev libonig5' oniguruma
}

need_text_libraries() { need_oniguruma && need_library utf8proc utf8proc.h libutf8proc-dev libutf8proc; }

# PyPI's Linux build of PyTorch brings gigabytes of CUDA libraries, so conda-forge's CPU build comes first.
need_torch() {
  [[ -f $deps/torch/.installed || -f $deps/conda-torch/.installed ]] && return
  # The benchmarks offer PyTorch this OpenBLAS in place of MKL.
  if conda_install conda-torch pytorch-cpu transformers safetensors 'libopenblas=*=*openmp*'; then
    touch "$deps/conda-torch/.installed"
  else
    pip_install torch torch transformers safetensors
  fi
}

# The newest g++ and clang on conda-forge, as g++-newest and clang++-newest. Remove .deps/conda-newest to renew them.
need_newest_compilers() {
  local name folder=$deps/conda-newest
  [[ -f $folder/.installed ]] && return
  conda_install conda-newest gxx clangxx || die "the newest compilers come from conda-forge, and need micromamba, mamba or conda"
  for name in g++ clang++; do link_program "$name-newest" env "PATH=$folder/bin:$PATH" "$name"; done
  touch "$folder/.installed"
}

# The versions of Ubuntu 22.04, in .deps/oldest-bin and .deps/conda-oldest.
need_oldest_tools() {
  [[ -x $deps/oldest-bin/meson ]] && return
  { conda_install conda-oldest cmake=3.22 nlohmann_json=3.10.5 && pip_install oldest-meson meson==0.61.2; } ||
    die "Meson 0.61, CMake 3.22 and nlohmann-json 3.10 could not be installed"
  mkdir -p "$deps/oldest-bin"
  ln -sf "$deps/conda-oldest/bin/cmake" "$deps/oldest-bin/"
  cp "$deps/oldest-meson/bin/meson" "$deps/oldest-meson/meson.py"
  link_program ../oldest-bin/meson python3 "$deps/oldest-meson/meson.py"
}

need_aarch64() {
  need_program aarch64-linux-gnu-g++-12 g++-12-aarch64-linux-gnu
  need_program qemu-aarch64 qemu-user
}

need_mpi() {
  need_program mpicxx libopenmpi-dev openmpi-bin
  need_program mpirun openmpi-bin
}

# Open MPI refuses root, and more processes than cores, unless told otherwise. MPICH ignores these.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

need_debian_peers() {
  [[ -d $deps/debian/usr/include/oneapi ]] && return
  debian_unpack libdnnl-dev libopenblas-pthread-dev libopenblas0-pthread ||
    die "OpenBLAS and oneDNN could not be installed"
}

need_numerical_peers() {
  [[ -f $deps/debian/usr/include/fftw3-mpi.h ]] && return
  debian_unpack libfftw3-mpi-dev libfftw3-dev libscalapack-openmpi-dev libopenblas0-pthread ||
    die "FFTW and ScaLAPACK could not be installed"
}

# need NAME...: runs need_NAME for each, in one script at a time.
need() {
  local name
  for name in "$@"; do
    locked install "need_$name" || exit 1
  done
  hash -r
}

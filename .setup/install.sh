# Finds the tools and headers that the run scripts need, and installs those that are missing.
# shellcheck shell=bash
#
# Whatever can work from a private folder goes into .deps, for root too, so that the system stays as it was.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
deps=$root/.deps
jobs=${TYPESHARD_JOBS:-$(getconf _NPROCESSORS_ONLN)}
PATH=$deps/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1

say() { printf 'typeshard: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" > /dev/null; }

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
system_install() {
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
  if ! "${apt[@]}" "${fetch[@]}" > /dev/null 2>&1; then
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

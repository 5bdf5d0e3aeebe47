# Declares the header-only library, and what its own tests, examples and benchmarks share.
project(
  'typeshard',
  'cpp',
  version: run_command(
    'awk',
    '$1 == "#define" && $2 ~ /^TYPESHARD_VERSION_/ { printf "%s%d", dot, $3; dot = "." }',
    files('include/typeshard/version.hpp'),
    check: true,
  ).stdout(),
  license: 'Apache-2.0',
  meson_version: '>=0.61',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'optimization=2', 'debug=false'],
)

cpp = meson.get_compiler('cpp')
fs = import('fs')

typeshard_dep = declare_dependency(include_directories: 'include', dependencies: dependency('threads'))
meson.override_dependency('typeshard', typeshard_dep)

# A subproject looks only for what its parent enables.
wanted = {}
foreach name : ['mpi', 'cuda', 'safetensors']
  wanted += {name: get_option(name).disable_auto_if(meson.is_subproject())}
endforeach

# MPICXX names the compiler wrapper of another MPI than the default.
mpi = dependency('mpi', language: 'cpp', include_type: 'system', required: wanted['mpi'])
if mpi.found()
  # Before glibc 2.34, shm_open is in a library of its own.
  mpi = declare_dependency(dependencies: [mpi, cpp.find_library('rt', required: false)])
  meson.override_dependency('typeshard-mpi', declare_dependency(dependencies: [typeshard_dep, mpi]))
endif

nlohmann_json = dependency('nlohmann_json', include_type: 'system', required: wanted['safetensors'])
if nlohmann_json.found()
  meson.override_dependency('typeshard-safetensors', declare_dependency(dependencies: [typeshard_dep, nlohmann_json]))
endif

# typeshard-cuda is for sources that nvcc compiles.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: wanted['cuda'])
toolkit = dependency('cuda', modules: ['cublasLt'], required: wanted['cuda'].disable_auto_if(not nvcc.found()))
has_cuda = nvcc.found() and toolkit.found()
if has_cuda
  nccl_folders = []
  foreach folder : [fs.parent(fs.parent(nvcc.full_path())) / 'lib64', '/usr/local/cuda/lib64']
    nccl_folders += fs.is_dir(folder) ? [folder] : []
  endforeach
  nccl = cpp.find_library('nccl', dirs: nccl_folders, required: get_option('nccl'))
  cuda_defines = nccl.found() ? [] : ['-DTYPESHARD_NO_NCCL']
  typeshard_cuda_dep = declare_dependency(compile_args: cuda_defines, dependencies: [typeshard_dep, toolkit, nccl])
  meson.override_dependency('typeshard-cuda', typeshard_cuda_dep)
endif

if meson.is_subproject()
  subdir_done()
endif

install_subdir('include/typeshard', install_dir: get_option('includedir'))
subdir('packaging')

add_project_arguments('-Wconversion', '-Wshadow', language: 'cpp')

# Meson has no globbing. The run scripts reconfigure when a file appears; by hand, use `meson setup --reconfigure`.
list_files = ['sh', '-c', 'cd "$1" && for f in $2; do if [ -f "$f" ]; then echo "$f"; fi; done', 'list_files']

header_libraries = {
  'doctest': ['doctest/doctest.h', get_option('tests')],
  'CLI11': ['CLI/CLI.hpp', get_option('tests') or get_option('examples')],
  'nlohmann_json': ['nlohmann/json.hpp', get_option('tests') or get_option('examples')],
}
extra_headers = get_option('extra_headers') == '' ? [] : ['-isystem' + get_option('extra_headers')]
third_party = {}
foreach name, library : header_libraries
  if not library[1]
    continue
  elif cpp.has_header(library[0], args: extra_headers)
    third_party += {name: declare_dependency(compile_args: extra_headers)}
  else
    third_party += {name: dependency(name, include_type: 'system')}
  endif
endforeach

# For the examples' tokenizer.
text_libraries = []
library_folders = get_option('extra_headers') == '' ? [] : [fs.parent(get_option('extra_headers')) / 'lib']
foreach name : get_option('tests') or get_option('examples') ? ['pcre2-8', 'utf8proc'] : []
  text_libraries += cpp.find_library(name, dirs: library_folders)
endforeach

with_mpi = mpi.found() ? [mpi, declare_dependency(compile_args: '-DTYPESHARD_WITH_MPI')] : []

# Meson would give a .cpp file to the C++ compiler, and ours serve both devices. No target of nvcc is built unasked.
if has_cuda
  nvcc_flags = ['-x', 'cu', '-std=c++20', '-O' + get_option('optimization'), '-arch=' + get_option('gpu_arch')]
  nvcc_flags += ['-Xcompiler=-fPIE', '-I' + meson.current_source_dir() / 'include', cuda_defines]
  if get_option('extra_headers') != ''
    nvcc_flags += ['-isystem', get_option('extra_headers')]
  endif
  if mpi.found()
    nvcc_flags += '-DTYPESHARD_WITH_MPI'
    mpicxx = find_program('mpicxx', required: false)
    foreach flag : mpicxx.found() ? run_command(mpicxx, '-show', check: false).stdout().split() : []
      nvcc_flags += flag.startswith('-I') ? ['-isystem', flag.substring(2)] : []
    endforeach
  endif
  with_nvcc = generator(
    nvcc,
    output: '@PLAINNAME@.o',
    depfile: '@PLAINNAME@.d',
    arguments: [nvcc_flags, '@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
  gpu_program = {'dependencies': [typeshard_cuda_dep, mpi], 'link_language': 'cpp', 'build_by_default': false}
endif

foreach folder : ['tests', 'examples', 'bench']
  if get_option(folder)
    subdir(folder)
  endif
endforeach

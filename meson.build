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
  toolkit_libraries = fs.parent(fs.parent(nvcc.full_path())) / 'lib64'
  toolkit_libraries = fs.is_dir(toolkit_libraries) ? toolkit_libraries : '/usr/local/cuda/lib64'
  nccl = dependency('', required: false)
  nccl_prefix = get_option('nccl').disabled() ? '' : get_option('nccl_prefix')
  if nccl_prefix == '' and not get_option('nccl').disabled()
    nccl = cpp.find_library(
      'nccl',
      dirs: toolkit_libraries,
      has_headers: 'nccl.h',
      header_dependencies: toolkit,
      required: false,
    )
    # PyTorch's wheels bring NCCL, which on many machines is the only copy. Only our own programs take it unasked.
    if not nccl.found() and (get_option('tests') or get_option('examples'))
      wheel = run_command('python3', '-c', 'import nvidia.nccl as n; print(list(n.__path__)[0])', check: false).stdout().strip()
      nccl_prefix = wheel != '' and fs.is_file(wheel / 'include/nccl.h') ? wheel : ''
    endif
  endif
  cuda_flags = []
  if nccl_prefix != ''
    # The wheel has no libnccl.so, so the library is linked by its full name.
    foreach file : ['include/nccl.h', 'lib/libnccl.so.2']
      assert(fs.is_file(nccl_prefix / file), 'NCCL is incomplete: there is no ' + nccl_prefix / file)
    endforeach
    cuda_flags += '-I' + nccl_prefix / 'include'
    nccl = declare_dependency(link_args: [nccl_prefix / 'lib/libnccl.so.2', '-Wl,-rpath,' + nccl_prefix / 'lib'])
  elif not nccl.found()
    assert(not get_option('nccl').enabled(), 'NCCL was not found; name its folder with -Dnccl_prefix')
    cuda_flags += '-DTYPESHARD_NO_NCCL'
  endif
  typeshard_cuda_dep = declare_dependency(compile_args: cuda_flags, dependencies: [typeshard_dep, toolkit, nccl])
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
foreach name : get_option('tests') or get_option('examples') ? ['onig', 'utf8proc'] : []
  text_libraries += cpp.find_library(name, dirs: library_folders)
endforeach
# They may be shared libraries. The run path is absolute, since examples/run moves its programs.
foreach folder : library_folders
  text_libraries += declare_dependency(link_args: '-Wl,-rpath,' + folder)
endforeach

with_mpi = mpi.found() ? [mpi, declare_dependency(compile_args: '-DTYPESHARD_WITH_MPI')] : []

# Meson would give a .cpp file to the C++ compiler, and ours serve both devices. No target of nvcc is built unasked.
if has_cuda
  nvcc_flags = ['-x', 'cu', '-std=c++20', '-arch=' + get_option('gpu_arch')]
  nvcc_flags += ['-Xcompiler=-fPIE', '-I' + meson.current_source_dir() / 'include', cuda_flags]
  if get_option('extra_headers') != ''
    nvcc_flags += ['-isystem', get_option('extra_headers')]
  endif
  nvcc_mpi_flags = []
  if mpi.found()
    nvcc_mpi_flags += '-DTYPESHARD_WITH_MPI'
    mpicxx = find_program('mpicxx', required: false)
    foreach flag : mpicxx.found() ? run_command(mpicxx, '-show', check: false).stdout().split() : []
      nvcc_mpi_flags += flag.startswith('-I') ? ['-isystem', flag.substring(2)] : []
    endforeach
  endif
  with_nvcc = generator(
    nvcc,
    output: '@PLAINNAME@.o',
    depfile: '@PLAINNAME@.d',
    arguments: [nvcc_flags, '@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
  # The loader may not know the toolkit's folder.
  gpu_program = {'build_rpath': toolkit_libraries, 'link_language': 'cpp', 'build_by_default': false}
endif

foreach folder : ['tests', 'examples', 'bench']
  if get_option(folder)
    subdir(folder)
  endif
endforeach

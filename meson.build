# Declares the header-only library, and what its own tests, examples and benchmarks share.
project(
  'typeshard',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.4',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'optimization=2', 'debug=false'],
)

typeshard_dep = declare_dependency(include_directories: 'include', dependencies: dependency('threads'))
meson.override_dependency('typeshard', typeshard_dep)

if meson.is_subproject()
  subdir_done()
endif

install_subdir('include/typeshard', install_dir: get_option('includedir'))
import('pkgconfig').generate(
  name: 'typeshard',
  description: 'Sharded tensors whose layout is in their type',
  libraries: '-pthread',
  extra_cflags: '-pthread',
  install_dir: get_option('datadir') / 'pkgconfig',
)

cpp = meson.get_compiler('cpp')
fs = import('fs')
add_project_arguments('-Wconversion', '-Wshadow', language: 'cpp')

# Meson has no globbing. The run scripts reconfigure when a file appears; by hand, use `meson setup --reconfigure`.
list_files = ['sh', '-c', 'cd "$1" && for f in $2; do if [ -f "$f" ]; then echo "$f"; fi; done', 'list_files']

header_libraries = {
  'doctest': ['doctest/doctest.h', get_option('tests')],
  'CLI11': ['CLI/CLI.hpp', get_option('examples')],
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

# Empty where MPI is not found. MPICXX names the compiler wrapper of another MPI than the default.
mpi = dependency('mpi', language: 'cpp', include_type: 'system', required: get_option('mpi'))
with_mpi = mpi.found() ? [mpi, declare_dependency(compile_args: '-DTYPESHARD_WITH_MPI')] : []

foreach folder : ['tests', 'examples', 'bench']
  if get_option(folder)
    subdir(folder)
  endif
endforeach

# Builds the portable tests and this folder's for `Cuda`: against the doubles, and with nvcc for real GPUs.
tests_folder = fs.parent(meson.current_source_dir())
on_gpus = []
foreach file : portable_files + cuda_files
  if not fs.name(file).startswith('pretend_') and not fs.name(file).startswith('host_')
    on_gpus += files(tests_folder / file)
  endif
endforeach

doubles_headers = declare_dependency(
  compile_args: '-DTYPESHARD_TEST_CUDA',
  include_directories: [include_directories('..'), include_directories('doubles/include', is_system: true)],
  dependencies: typeshard_dep,
)
doubles_files = run_command(list_files, meson.current_source_dir(), 'doubles/*.cpp', check: true).stdout().split()
doubles = static_library('doubles', doubles_files, dependencies: doubles_headers, build_by_default: false)

# Unoptimised, since compiling these takes far longer than running them.
pretend_program = {'override_options': ['optimization=0'], 'build_by_default': false}
executable(
  'cuda_test',
  bundles['portable'],
  bundles['cuda'],
  link_with: [test_main, doubles],
  dependencies: [doubles_headers, doctest, third_party['nlohmann_json']],
  kwargs: pretend_program,
)
if mpi.found()
  executable('cuda_mpi', 'mpi.cpp', link_with: doubles, dependencies: [doubles_headers, mpi], kwargs: pretend_program)
endif

# The language-model examples. As under nvcc, they get the runtime's header before any other.
foreach name : ['generate', 'finetune']
  executable(
    name,
    '../../examples' / name + '.cpp',
    cpp_args: ['-DTYPESHARD_WITH_CUDA', '-DTYPESHARD_ONLY_CUDA', '-include', 'cuda_runtime.h'],
    link_with: doubles,
    dependencies: [doubles_headers, with_models, third_party['CLI11'], third_party['nlohmann_json']],
    kwargs: pretend_program,
  )
endforeach

if has_cuda
  test_flags = ['-DTYPESHARD_TEST_CUDA', '-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS', '-I' + tests_folder]
  # Files in different folders may have one name.
  objects = with_nvcc.process(on_gpus, extra_args: test_flags, preserve_path_from: tests_folder)
  executable('gpu_test', objects, link_with: test_main, kwargs: gpu_program)
  if mpi.found()
    executable('gpu_mpi', with_nvcc.process('mpi.cpp'), kwargs: gpu_program)
  endif
endif

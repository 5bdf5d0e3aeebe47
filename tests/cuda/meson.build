# Builds the programs that tests/gpu runs, twice: against the doubles, and with nvcc for real GPUs.
tests_folder = fs.parent(meson.current_source_dir())
small_examples = {'sharded_mlp': files('../../examples/sharded_mlp.cpp'), 'custom_op': files('../../examples/custom_op.cpp')}
# Leaving the CPU out of these halves their build.
cuda_only = {
  'generate': files('../../examples/generate.cpp'),
  'finetune': files('../../examples/finetune.cpp'),
  'bench': files('../../bench/gpu.cpp'),
}
programs = {'dry_run.doubles': cpu_examples['dry_run']}

doubles_headers = declare_dependency(
  compile_args: '-DTYPESHARD_TEST_CUDA',
  include_directories: [include_directories('..'), include_directories('doubles/include', is_system: true)],
  dependencies: typeshard_dep,
)
doubles_files = run_command(list_files, meson.current_source_dir(), 'doubles/*.cpp', check: true).stdout().split()
doubles = static_library('doubles', doubles_files, dependencies: doubles_headers, build_by_default: false)

# Unoptimised, since compiling these takes far longer than running them.
pretend_program = {'override_options': ['optimization=0'], 'build_by_default': false}
programs += {
  'suites.doubles': executable(
    'cuda_test',
    bundles['portable'],
    bundles['cuda'],
    link_with: [test_main, doubles],
    dependencies: [doubles_headers, doctest, third_party['nlohmann_json']],
    kwargs: pretend_program,
  ),
}
if mpi.found()
  programs += {'mpi.doubles': executable('cuda_mpi', 'mpi.cpp', link_with: doubles, dependencies: [doubles_headers, mpi], kwargs: pretend_program)}
endif

# Each group is compiled as one source, so that its programs share their kernels. As under nvcc, the runtime's header comes first.
foreach group, members : {'small_examples': small_examples, 'cuda_only': cuda_only}
  sources = []
  foreach name, source : members
    sources += source
  endforeach
  joined = static_library(
    group,
    custom_target(input: sources, output: group + '.cpp', command: bundle),
    cpp_args: ['-DTYPESHARD_WITH_CUDA', '-include', 'cuda_runtime.h'] + (group == 'cuda_only' ? ['-DTYPESHARD_ONLY_CUDA'] : []),
    dependencies: [doubles_headers, third_party['CLI11'], third_party['nlohmann_json']],
    kwargs: pretend_program,
  )
  foreach name, source : members
    main = configure_file(
      input: 'main.cpp.in',
      output: name + '_main.cpp',
      configuration: {'NAMESPACE': name == 'bench' ? 'bench_gpu' : 'examples_' + name},
    )
    libraries = group == 'cuda_only' ? [typeshard_dep, with_models] : [typeshard_dep]
    programs += {name + '.doubles': executable(name, main, link_with: [joined, doubles], dependencies: libraries, kwargs: pretend_program)}
  endforeach
endforeach

if has_cuda
  # nvcc's -O concerns only host code, which is optimised only in the programs that are timed.
  unoptimised = ['-O0', '-I' + tests_folder]
  if get_option('werror')
    unoptimised += ['-Werror=all-warnings', '-Xcompiler=-Wall,-Wextra,-Wconversion,-Wshadow,-Werror']
  endif
  foreach name, source : small_examples + cuda_only
    flags = name in cuda_only ? ['-O2', '-DTYPESHARD_ONLY_CUDA'] : unoptimised
    objects = with_nvcc.process(source, extra_args: flags + ['-DTYPESHARD_WITH_CUDA'])
    libraries = name in ['generate', 'finetune'] ? [typeshard_cuda_dep, with_models] : [typeshard_cuda_dep]
    programs += {name + '.nvcc': executable('gpu_' + name, objects, dependencies: libraries, kwargs: gpu_program)}
  endforeach

  on_gpus = []
  foreach file : portable_files + cuda_files
    on_gpus += fs.name(file).startswith('pretend_') ? [] : files(tests_folder / file)
  endforeach
  sources = []
  foreach i : range(get_option('gpu_bundles'))
    sources += 'gpu_@0@.cpp'.format(i)
  endforeach
  objects = with_nvcc.process(
    custom_target(input: on_gpus, output: sources, command: bundle),
    extra_args: unoptimised + ['-DTYPESHARD_TEST_CUDA', '-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS'],
  )
  programs += {'suites.nvcc': executable('gpu_test', objects, link_with: test_main, dependencies: typeshard_cuda_dep, kwargs: gpu_program)}
  if mpi.found()
    objects = with_nvcc.process('mpi.cpp', extra_args: unoptimised + nvcc_mpi_flags)
    programs += {'mpi.nvcc': executable('gpu_mpi', objects, dependencies: [typeshard_cuda_dep, mpi], kwargs: gpu_program)}
  endif
endif

# A link appears once its program is complete, so tests/gpu can start that while Ninja builds the others.
foreach name, program : programs
  custom_target(input: program, output: name, command: ['ln', '-sf', program.full_path(), '@OUTPUT@'])
endforeach

# What tests/gpu needs to know of this build.
found = '{"cuda": "@0@", "nccl": @1@, "mpi": @2@}'.format(
  has_cuda ? toolkit.version() : '',
  has_cuda and nccl.found(),
  mpi.found(),
)
configure_file(output: 'found.json', command: ['echo', found], capture: true)

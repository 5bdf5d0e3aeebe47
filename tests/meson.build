# Builds one doctest executable from the *_test.cpp files of each folder, and, far faster, one from them all.
suites = {}
foreach file : run_command(list_files, meson.current_source_dir(), '*/*_test.cpp', check: true).stdout().split()
  folder = fs.parent(file)
  suites += {folder: suites.get(folder, []) + [file]}
endforeach

# Without a try block around each assertion, test files compile markedly faster.
doctest = declare_dependency(compile_args: '-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS', dependencies: third_party['doctest'])
test_main = static_library('test_main', 'main.cpp', dependencies: doctest, override_options: ['optimization=0'])

# The tokenizer and settings of the examples, and the checkpoints that tests/tools/tiny_models.py wrote.
model_files = static_library(
  'model_files',
  run_command(list_files, meson.current_source_dir(), '../examples/lm/*.cpp ../examples/text/*.cpp', check: true).stdout().split(),
  dependencies: [typeshard_dep, third_party['nlohmann_json'], text_libraries],
  override_options: ['optimization=0', 'unity=on', 'unity_size=64'],
)
with_models = declare_dependency(
  link_with: model_files,
  compile_args: '-DTYPESHARD_FIXTURES="@0@"'.format(meson.current_source_dir() / 'models/fixtures'),
)
executable('encode', 'text/encode.cpp', dependencies: [typeshard_dep, with_models], build_by_default: false)
executable('op_db', 'ops/op_db.cpp', dependencies: [typeshard_dep, third_party['doctest']], build_by_default: false)
shared_module('torch_bridge', 'interop/torch_bridge.cpp', cpp_args: extra_headers, dependencies: typeshard_dep, build_by_default: false)

# The examples that tests drive. examples/run's builds are more optimised, and take far longer.
# -Og saves a quarter of -O1's time. The other tests keep -O1, since below it g++ does not fuse the kernels' products.
cpu_examples = {}
foreach name : ['generate', 'finetune', 'dry_run']
  program = executable(
    name,
    '../examples' / name + '.cpp',
    dependencies: [typeshard_dep, with_models, with_mpi, third_party['CLI11'], third_party['nlohmann_json']],
    override_options: get_option('optimization') == '1' ? ['optimization=g'] : [],
    build_by_default: false,
  )
  cpu_examples += {name: program}
endforeach

# These get their ranks from support::on_mesh, so the same object files also run under mpirun.
portable_tests = 'quant/*_test.cpp attention/*_test.cpp moe/*_test.cpp tensor/redistribute*_test.cpp tensor/halo_test.cpp tensor/root_test.cpp tensor/strided_test.cpp ops/*_test.cpp nn/*_test.cpp autograd/*_test.cpp train/*_test.cpp'
portable_files = run_command(list_files, meson.current_source_dir(), portable_tests, check: true).stdout().split()
host_files = []

foreach folder, files : suites
  if folder in ['mpi', 'cuda']
    continue
  endif
  executable(
    folder + '_test',
    files,
    link_with: test_main,
    dependencies: [typeshard_dep, doctest, third_party['nlohmann_json'], folder in ['text', 'models'] ? with_models : []],
    build_by_default: false,
  )
  foreach file : files
    host_files += file in portable_files ? [] : [file]
  endforeach
endforeach

# These also run on Cuda, but not under mpirun.
cuda_files = ['backend/device_test.cpp', 'debug/trace_test.cpp', 'io/load_test.cpp', 'property/programs_test.cpp'] + suites['cuda']

bundle = [find_program('python3'), files('tools/bundle.py'), '@INPUT@', '--output', '@OUTPUT@']
bundles = {}
foreach name, listed : {'portable': portable_files, 'host': host_files, 'cuda': cuda_files}
  bundles += {
    name: custom_target(
      input: listed,
      output: name == 'cuda' ? ['cuda_0.cpp'] : [name + '_0.cpp', name + '_1.cpp'],
      command: bundle,
    ),
  }
endforeach
bundled = {}
foreach name : ['portable', 'host']
  bundled += {name: static_library(name, bundles[name], dependencies: [typeshard_dep, doctest, third_party['nlohmann_json'], with_models])}
endforeach
all_test = executable('all_test', 'tensor/sharding_alone.cpp', link_whole: [test_main, bundled['portable'], bundled['host']], dependencies: [typeshard_dep, with_models])
test('all', all_test, timeout: 600)

if mpi.found() and 'mpi' in suites
  mpi_programs = [
    executable('mpi_test', 'mpi/main.cpp', suites['mpi'], link_whole: bundled['portable'], dependencies: [typeshard_dep, doctest, mpi]),
    executable('mpi_jobs', 'mpi/jobs.cpp', dependencies: [typeshard_dep, mpi]),
  ]
  test('mpi', find_program('python3'), args: [files('mpi/jobs_test.py'), meson.current_build_dir(), '300'], depends: mpi_programs, timeout: 900)
endif

subdir('cuda')

# Builds one program from each .cpp file in this folder, and with nvcc another that also takes `--device cuda`.

# As one source, since most of each file's build would be the JSON parser.
model_files = static_library(
  'model_files',
  run_command(list_files, meson.current_source_dir(), 'lm/*.cpp text/*.cpp', check: true).stdout().split(),
  dependencies: [typeshard_dep, third_party['nlohmann_json'], text_libraries],
  override_options: ['unity=on', 'unity_size=64'],
)

foreach file : run_command(list_files, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  # The other programs need not wait for this library.
  source = fs.read(file)
  reads_models = source.contains('#include "lm/') or source.contains('#include "text/')
  linked = reads_models ? {'link_with': model_files} : {}
  executable(
    fs.stem(file),
    file,
    dependencies: [typeshard_dep, with_mpi, third_party['CLI11'], third_party['nlohmann_json']],
    kwargs: linked,
  )
  if has_cuda and file != 'dry_run.cpp'
    objects = with_nvcc.process(file, extra_args: ['-O' + get_option('optimization'), '-DTYPESHARD_WITH_CUDA'] + nvcc_mpi_flags)
    executable(fs.stem(file) + '-cuda', objects, dependencies: [typeshard_cuda_dep, mpi], kwargs: linked + gpu_program)
  endif
endforeach

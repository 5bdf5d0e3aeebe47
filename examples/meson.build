# Builds one program from each .cpp file in this folder, and with nvcc another that also takes `--device cuda`.
foreach file : run_command(list_files, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  executable(
    fs.stem(file),
    file,
    dependencies: [typeshard_dep, with_mpi, third_party['CLI11'], third_party['nlohmann_json']],
  )
  if has_cuda
    executable(fs.stem(file) + '-cuda', with_nvcc.process(file, extra_args: '-DTYPESHARD_WITH_CUDA'), kwargs: gpu_program)
  endif
endforeach

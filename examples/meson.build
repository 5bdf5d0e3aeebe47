# Builds one program from each .cpp file in this folder.
foreach file : run_command(list_files, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  executable(
    fs.stem(file),
    file,
    dependencies: [typeshard_dep, with_mpi, third_party['CLI11'], third_party['nlohmann_json']],
  )
endforeach

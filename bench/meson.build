# Builds one program from each .cpp file in this folder, with the peer libraries that it is measured against.
peers = get_option('peers')
library_folders = []
peer_setup = []
if peers != ''
  # A conda environment has the libraries in lib; unpacked Debian packages have them further down.
  multiarch = host_machine.cpu_family() + '-linux-gnu'
  peer_flags = []
  foreach folder : [multiarch / 'openblas-pthread', multiarch, '.']
    if fs.is_dir(peers / 'lib' / folder)
      library_folders += peers / 'lib' / folder
    endif
    peer_flags += '-isystem' + peers / 'include' / folder
  endforeach
  # An old-style run path also serves the libraries that the peers themselves need.
  run_path = ['-Wl,--disable-new-dtags', '-Wl,-rpath,' + ':'.join(library_folders)]
  peer_setup = declare_dependency(compile_args: peer_flags, link_args: run_path + ['-Wl,--allow-shlib-undefined'])
endif
peer = {}
foreach name : ['openblas', 'dnnl', 'fftw3_mpi', 'fftw3', 'scalapack-openmpi']
  peer += {name: [peer_setup, cpp.find_library(name, dirs: library_folders, required: false, disabler: true)]}
endforeach
has_json = cpp.has_header('nlohmann/json.hpp', args: extra_headers)
json = has_json ? declare_dependency(compile_args: extra_headers) : disabler()

needs_mpi = mpi.found() ? mpi : disabler()
peers_of = {
  'moe': json,
  'linear': [peer['openblas'], peer['dnnl']],
  'redistribute': needs_mpi,
  'overlap': needs_mpi,
  'pdgemm': [needs_mpi, peer['openblas'], peer['scalapack-openmpi']],
  'numerics': [needs_mpi, peer['fftw3_mpi'], peer['fftw3'], peer['scalapack-openmpi']],
}

# The files of examples/ that read a model's folder.
model_folder = '../examples/lm/settings.cpp ../examples/lm/decoding.cpp ../examples/lm/weights.cpp ../examples/lm/folder.cpp ../examples/lm/gguf_*.cpp'
model_folder = declare_dependency(sources: run_command(list_files, meson.current_source_dir(), model_folder, check: true).stdout().split())
peers_of += {'generate': [json, model_folder], 'attention': [json, declare_dependency(sources: '../examples/lm/folder.cpp')]}

foreach file : run_command(list_files, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  # That one is built in tests/cuda, with the other programs for GPUs.
  if file != 'gpu.cpp'
    executable(fs.stem(file), file, dependencies: [typeshard_dep, peers_of.get(fs.stem(file), [])])
  endif
endforeach

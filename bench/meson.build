# Builds one program from each .cpp file in this folder, with the peer libraries that it is measured against.
peers = get_option('peers')
if peers == ''
  openblas = dependency('openblas', include_type: 'system', required: false, disabler: true)
  onednn = cpp.find_library('dnnl', required: false, disabler: true)
else
  # A conda environment has the libraries in lib; unpacked Debian packages have them further down.
  multiarch = host_machine.cpu_family() + '-linux-gnu'
  library_folders = []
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
  openblas = [peer_setup, cpp.find_library('openblas', dirs: library_folders)]
  onednn = cpp.find_library('dnnl', dirs: library_folders)
endif

has_json = cpp.has_header('nlohmann/json.hpp', args: extra_headers)
json = has_json ? declare_dependency(compile_args: extra_headers) : disabler()

peers_of = {'moe': json, 'linear': [openblas, onednn], 'redistribute': mpi.found() ? mpi : disabler()}

# The files of examples/ that read a model's folder.
model_folder = '../examples/lm/settings.cpp ../examples/lm/decoding.cpp ../examples/lm/weights.cpp ../examples/lm/folder.cpp'
model_folder = declare_dependency(sources: run_command(list_files, meson.current_source_dir(), model_folder, check: true).stdout().split())
peers_of += {'generate': [json, model_folder]}

foreach file : run_command(list_files, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  # That one is built in tests/cuda, with the other programs for GPUs.
  if file != 'gpu.cpp'
    executable(fs.stem(file), file, dependencies: [typeshard_dep, peers_of.get(fs.stem(file), [])])
  endif
endforeach

# Installs what pkg-config and CMake's find_package read. Their paths are relative, so the prefix can be moved.
data_folder = get_option('datadir')
headers = get_option('prefix') / get_option('includedir')
# Meson makes a folder relative to the prefix unless it lies outside.
if not fs.is_absolute(data_folder) and not fs.is_absolute(get_option('includedir'))
  headers = get_option('includedir')
  foreach part : data_folder.split('/')
    headers = part in ['', '.'] ? headers : '..' / headers
  endforeach
endif

cmake_folder = data_folder / 'cmake/typeshard'
install_data('../include/targets.cmake', install_dir: cmake_folder)
foreach file : ['typeshard-config.cmake', 'typeshard-config-version.cmake']
  configure_file(
    input: file + '.in',
    output: file,
    configuration: {'HEADERS': '../..' / headers, 'VERSION': meson.project_version()},
    install_dir: cmake_folder,
  )
endforeach
install_data('../LICENSE', install_dir: data_folder / 'licenses/typeshard')

# MPI libraries share no name in pkg-config. Debian's stands for whichever is installed.
mpi_package = 'mpi-cxx'
foreach name : mpi.found() ? ['mpi-cxx', 'ompi-cxx', 'mpich', 'impi'] : []
  if dependency(name, method: 'pkg-config', required: false).found()
    mpi_package = name
    break
  endif
endforeach

nccl_fields = {'CFLAGS': '', 'LIBS': ' -lnccl'}
if not (has_cuda ? nccl.found() : not get_option('nccl').disabled())
  nccl_fields = {'CFLAGS': '-DTYPESHARD_NO_NCCL', 'LIBS': ''}
elif has_cuda and nccl_prefix != ''
  nccl_fields = {'CFLAGS': '-I' + nccl_prefix / 'include', 'LIBS': ' -L@0@/lib -l:libnccl.so.2'.format(nccl_prefix)}
endif
packages = {
  'typeshard': {'DESCRIPTION': 'Sharded tensors whose layout is in their type', 'CFLAGS': '-pthread', 'LIBS': '-pthread'},
  'typeshard-mpi': {'DESCRIPTION': 'typeshard on MPI processes', 'REQUIRES': 'typeshard ' + mpi_package, 'LIBS': '-lrt'},
  'typeshard-safetensors': {'DESCRIPTION': 'typeshard with files', 'REQUIRES': 'typeshard nlohmann_json'},
  # It does not require typeshard, since nvcc refuses -pthread.
  'typeshard-cuda': {
    'DESCRIPTION': 'typeshard on NVIDIA GPUs, for nvcc',
    'CFLAGS': nccl_fields['CFLAGS'],
    'LIBS': '-lcublasLt -lpthread' + nccl_fields['LIBS'],
  },
}
shared_fields = {'HEADERS': '${pcfiledir}/..' / headers, 'VERSION': meson.project_version(), 'REQUIRES': '', 'CFLAGS': '', 'LIBS': ''}
foreach name, fields : packages
  configure_file(
    input: 'typeshard.pc.in',
    output: name + '.pc',
    configuration: shared_fields + {'NAME': name} + fields,
    install_dir: data_folder / 'pkgconfig',
  )
endforeach

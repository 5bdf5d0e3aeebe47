# A user's Meson project. typeshard is installed, or comes from subprojects/typeshard.wrap.
project('consumer', 'cpp', meson_version: '>=0.61', default_options: ['cpp_std=c++20', 'buildtype=plain'])

typeshard = dependency('typeshard', version: get_option('expected_version'))
executable('mlp', 'mlp.cpp', dependencies: typeshard, install: true)

foreach name : get_option('components')
  if name == 'cuda'
    add_languages('cuda', native: false)
    executable('with_cuda', 'with_cuda.cu', dependencies: dependency('typeshard-cuda'), override_options: 'cuda_std=c++20')
  else
    executable('with_' + name, 'with_' + name + '.cpp', dependencies: dependency('typeshard-' + name))
  endif
endforeach

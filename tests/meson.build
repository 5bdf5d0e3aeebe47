# Builds one doctest executable from the *_test.cpp files of each folder.
suites = {}
foreach file : run_command(list_files, meson.current_source_dir(), '*/*_test.cpp', check: true).stdout().split()
  folder = fs.parent(file)
  suites += {folder: suites.get(folder, []) + [file]}
endforeach

# Without a try block around each assertion, test files compile markedly faster.
doctest = declare_dependency(compile_args: '-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS', dependencies: third_party['doctest'])
test_main = static_library('test_main', 'main.cpp', dependencies: doctest, override_options: ['optimization=0'])

foreach folder, files : suites
  suite = executable(
    folder + '_test',
    files,
    link_with: test_main,
    dependencies: [typeshard_dep, doctest, third_party['nlohmann_json']],
  )
  test(folder, suite, timeout: 300)
endforeach

# A user's CMake project. typeshard is fetched from ORIGIN, or else installed.
cmake_minimum_required(VERSION 3.22...3.25)
project(consumer LANGUAGES CXX)

if("cuda" IN_LIST COMPONENTS)
  set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
  enable_language(CUDA)
endif()

if(ORIGIN)
  include(FetchContent)
  set(TYPESHARD_COMPONENTS "${COMPONENTS}")
  FetchContent_Declare(typeshard ${ORIGIN} SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(typeshard)
else()
  find_package(typeshard ${REQUEST} REQUIRED COMPONENTS ${COMPONENTS})
endif()
if(NOT typeshard_VERSION STREQUAL EXPECTED_VERSION)
  message(FATAL_ERROR "typeshard_VERSION is '${typeshard_VERSION}'")
endif()

add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE typeshard::typeshard)
install(TARGETS mlp)

# A library of the user's that is itself installed for others.
add_library(engine INTERFACE)
target_link_libraries(engine INTERFACE typeshard::typeshard)
install(TARGETS engine EXPORT engine)
install(EXPORT engine DESTINATION share/cmake/engine)

foreach(name IN LISTS COMPONENTS)
  file(GLOB source with_${name}.*)
  add_executable(with_${name} ${source})
  target_link_libraries(with_${name} PRIVATE typeshard::${name})
endforeach()

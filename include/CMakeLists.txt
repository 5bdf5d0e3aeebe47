# For FetchContent with SOURCE_SUBDIR include, and add_subdirectory. It builds and installs nothing.
cmake_minimum_required(VERSION 3.18...3.31)

file(STRINGS typeshard/version.hpp version REGEX "^#define TYPESHARD_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(typeshard VERSION ${version} DESCRIPTION "Sharded tensors whose layout is in their type" LANGUAGES CXX)

include("${CMAKE_CURRENT_LIST_DIR}/targets.cmake")
_typeshard_add_library("${CMAKE_CURRENT_LIST_DIR}" GLOBAL)
# The optional parts that the parent asks for.
foreach(component IN LISTS TYPESHARD_COMPONENTS)
  _typeshard_add_component(${component} problem GLOBAL)
  if(problem)
    message(FATAL_ERROR "${problem}")
  endif()
endforeach()

get_directory_property(parent PARENT_DIRECTORY)
if(parent)
  set(typeshard_VERSION ${version} PARENT_SCOPE)
else()
  message(WARNING "This folder is for other CMake projects to add. To install typeshard, use Meson: see docs/installing.md")
endif()

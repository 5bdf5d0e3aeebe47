// The library's version, which the Meson and CMake builds also read from here, and the C++ that it needs.
#pragma once

// NOLINTBEGIN(modernize-macro-to-enum): these are for #if.
#define TYPESHARD_VERSION_MAJOR 0
#define TYPESHARD_VERSION_MINOR 1
#define TYPESHARD_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// One number to compare: 1.2.3 is 10203.
#define TYPESHARD_VERSION (TYPESHARD_VERSION_MAJOR * 10000 + TYPESHARD_VERSION_MINOR * 100 + TYPESHARD_VERSION_PATCH)

#if __cplusplus < 202002L
#error "typeshard: this library needs C++20; compile with -std=c++20 or later (in Meson, cpp_std=c++20)"
#include <C++20>  // Unlike #error, a missing file stops the compiler.
#endif

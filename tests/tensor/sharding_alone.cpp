// The header for sharding alone brings in no compute kernels. It is a source of its own, as no test file is.
#include "typeshard/sharding.hpp"

template <class T>
concept Defined = requires { sizeof(T); };

static_assert(!Defined<typeshard::detail::Kernels<typeshard::Cpu>>);

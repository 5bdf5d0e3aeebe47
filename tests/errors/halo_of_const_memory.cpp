// Halos are to be written into const memory
// error: typeshard: a halo exchange writes the padded array
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x, const LocalTensor<float, LocalShape<dyn>>& padded) {
#ifdef MISTAKE
  const auto halos = halo_exchange<Shard<0>>(x.mesh(), x.shape(), padded.local(), {{1, 1}});
#else
  const auto halos = halo_exchange<Shard<0>>(x.mesh(), x.shape(), padded.mutable_local(), {{1, 1}});
#endif
}

// A mixture of experts is given a pending sum
// error: typeshard: this operation is not linear
// shows: op::route
// shows: axis<tp>
#include <typeshard/experts.hpp>

#include "prelude.hpp"

using Layer = MixtureOfExperts<TopKRouter<float, 4, 8, Line>, RoutedExperts<float, 4, 8, 2, Line, tp>>;

void example(const Layer& layer, const Floats<Shape<6, 8>, Partial<>>& x) {
#ifdef MISTAKE
  layer(x);
#else
  layer(redistribute<Shard<0>>(x));
#endif
}

// A column-major mdspan is taken for a view
// error: typeshard: a view is row-major, and this mdspan is column-major
// shows: layout_left
#include <typeshard/mdspan.hpp>

#include "../../errors/prelude.hpp"

void example(std::mdspan<float, std::extents<int, 4, 8>, std::layout_left> fortran) {
#ifdef MISTAKE
  from_mdspan<Shape>(fortran);
#else
  from_mdspan<Shape>(std::mdspan<float, std::extents<int, 8, 4>>(fortran.data_handle()));
#endif
}

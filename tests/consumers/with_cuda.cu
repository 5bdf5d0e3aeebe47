// A user's program that needs CUDA. Without a GPU, it must still link, start and say so.
#include <string>
#include <typeshard/cuda.hpp>

using namespace typeshard;

struct tp : Axis<"tp", 1> {};

int main() {
  try {
    launch<Mesh<Cuda, tp>>([](auto) {});
  } catch (const Error& error) {
    if (std::string(error.what()).find("NVIDIA driver") == std::string::npos) throw;
  }
  return 0;
}

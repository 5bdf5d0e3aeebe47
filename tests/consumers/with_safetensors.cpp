// A user's program that needs nlohmann-json: it writes a safetensors file and reads it back.
#include <typeshard/safetensors.hpp>
#include <vector>

using namespace typeshard;

int main() {
  const std::vector<float> values{1, 2, 3};
  save("x.safetensors", {{"x", View{values.data(), Shape<3>{}}}});
  return Safetensors("x.safetensors").rows<float>("x", 0, 3) == values ? 0 : 1;
}

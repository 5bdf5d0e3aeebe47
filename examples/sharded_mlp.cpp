// Runs tensor- and sequence-parallel MLPs: two on generated weights, or one layer of a pretrained model.
#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <string>

#include "mlp/generated.hpp"
#include "mlp/pretrained.hpp"
#include "support/command_line.hpp"
#include "support/run.hpp"

namespace {

struct Arguments {
  typeshard::Index ranks = example::default_ranks(2);
  std::string device = "cpu";
  std::string model;
  typeshard::Index layer = 0;
  std::string input;
  std::string output;
};

template <class Device>
void run(const Arguments& arguments) {
  using Line = typeshard::Mesh<Device, mlp::tp>;
  if (arguments.model.empty()) {
    example::launch<Line>({arguments.ranks}, [](const Line& mesh) {
      mlp::show<mlp::SmallNetwork>(mesh, "LayerNorm, Linear, ReLU, Linear");
      mlp::show<mlp::SwiGluBlock>(mesh, "SwiGLU block");
    });
    return;
  }
  const mlp::Checkpoint model(arguments.model, arguments.layer);
  example::launch<Line>({arguments.ranks},
                        [&](const Line& mesh) { mlp::run_layer(mesh, model, arguments.input, arguments.output); });
}

}  // namespace

int main(int argc, char** argv) try {
  Arguments arguments;
  CLI::App app("Runs tensor- and sequence-parallel MLPs, on generated weights or from a pretrained model.");
  app.add_option("--ranks", arguments.ranks, "How many ranks share the work")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  example::add_device_option(app, arguments.device);
  auto* model = app.add_option("--model", arguments.model, "A Hugging Face folder of the GPT-2 or Llama family")
                    ->check(CLI::ExistingDirectory);
  app.add_option("--layer", arguments.layer, "The layer whose x + mlp(norm(x)) is computed")
      ->needs(model)
      ->capture_default_str();
  app.add_option("--input", arguments.input, "A safetensors file with x [tokens, hidden]; generated if left out")
      ->needs(model);
  app.add_option("--output", arguments.output, "The safetensors file that gets y")->needs(model);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  example::on_device(arguments.device, [&](auto device) { run<decltype(device)>(arguments); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "sharded_mlp: " << error.what() << '\n';
  return 1;
}

// Runs BERT, ViT or T5 from a Hugging Face folder, tensor-parallel, and writes its last hidden state.
#include <CLI/CLI.hpp>
#include <exception>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "encoders/bert.hpp"
#include "encoders/t5.hpp"
#include "encoders/vit.hpp"
#include "lm/folder.hpp"
#include "support/command_line.hpp"
#include "support/run.hpp"

namespace {

using namespace encoders;

struct Arguments {
  std::string model, input, output;
  Index ranks = example::default_ranks(2);
  std::string device = "cpu";
  LaunchOptions launch;
};

constexpr const char* result_name = "last_hidden_state";

// The inputs and the weights are safetensors files too.
void require_replaceable(const std::string& output) {
  if (!std::filesystem::is_regular_file(output) || std::filesystem::is_empty(output)) return;
  try {
    if (Safetensors(output).names() == std::vector<std::string>{result_name}) return;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a file of another kind is refused below.
  }
  throw Error("typeshard: " + output + " holds something other than an earlier result; give another --output");
}

template <class M>
void run(const Arguments& arguments) {
  const Pretrained model(lm::find_model(arguments.model));
  const std::string& family = model.family;
  if (family != "bert" && family != "vit" && family != "t5")
    model.config["model_type"].refuse("expected bert, vit or t5");
  const Inputs inputs(arguments.input);
  const auto body = [&](const M& mesh) {
    if (mesh.rank() == 0) require_replaceable(arguments.output);
    Hidden<M> y;
    if (family == "bert") y = Bert<M>(mesh, model)(inputs);
    if (family == "vit") y = Vit<M>(mesh, model)(inputs);
    if (family == "t5") y = T5<M>(mesh, model)(inputs);
    const std::vector<float> whole = to_vector(y);
    if (mesh.rank() != 0) return;
    save(arguments.output, {{result_name, View{whole.data(), y.shape()}}});
    std::cout << "wrote " << result_name << ' ' << y.shape() << " to " << arguments.output << '\n';
  };
  example::launch<M>({arguments.ranks}, body, arguments.launch);
}

}  // namespace

int main(int argc, char** argv) try {
  Arguments arguments;
  CLI::App app("Runs BERT, ViT or T5, tensor-parallel, and writes its last hidden state.");
  app.add_option("--model", arguments.model, "A Hugging Face folder, or a name in the Hugging Face cache")->required();
  app.add_option("--input", arguments.input, "A safetensors file of tensors named as transformers' arguments")
      ->required();
  app.add_option("--output", arguments.output, "The safetensors file that gets last_hidden_state")->required();
  app.add_option("--ranks", arguments.ranks, "How many ranks share the work")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  example::add_threads_option(app, arguments.launch);
  example::add_device_option(app, arguments.device);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  example::on_device(arguments.device, [&](auto device) { run<Mesh<decltype(device), tp>>(arguments); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "encode: " << error.what() << '\n';
  return 1;
}

// llama.cpp's side of generate.py, on two threads. Arguments: MODEL.gguf LOGITS_FILE FLASH_ATTENTION(0|1).
#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "turns.hpp"

namespace {

// Returns the logits after the last of `count` tokens, the first of which is at position `first`.
const float* extend(llama_context* context, llama_batch_ext* batch, const std::vector<llama_token>& ids, int first,
                    int count) {
  llama_batch_ext_clear(batch);
  for (llama_pos position = first; position < first + count; ++position) {
    llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, ids[position]), &position);
  }
  llama_batch_ext_set_output_logits(batch, count - 1, true);
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) throw std::runtime_error("llama_process failed");
  return llama_get_logits_ith(context, -1);
}

}  // namespace

int main(int argc, char** argv) try {
  llama_log_set([](ggml_log_level level, const char* text,
                   void*) { std::fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); },
                nullptr);
  llama_backend_init();
  if (argc != 4) return std::puts(llama_print_system_info()) < 0;

  llama_model_params loading = llama_model_default_params();
  // Memory of its own can have huge pages, which a mapped file cannot.
  loading.load_mode = LLAMA_LOAD_MODE_NONE;
  llama_model* model = llama_model_load_from_file(argv[1], loading);
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = turns::context;
  settings.n_threads = settings.n_threads_batch = 2;
  settings.flash_attn_type = argv[3][0] == '1' ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = model != nullptr ? llama_init_from_model(model, settings) : nullptr;
  if (context == nullptr) throw std::runtime_error(std::string("cannot load ") + argv[1]);
  llama_batch_ext* batch = llama_batch_ext_init(context);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  const auto ids = turns::script<llama_token>(vocabulary);

  for (turns::Turn turn; turn.read();) {
    llama_memory_clear(llama_get_memory(context), false);
    turns::Stopwatch watch;
    const float* logits = extend(context, batch, ids, 0, turn.prompt);
    const double reading = watch.lap();
    for (int step = 0; step < turn.steps; ++step) {
      logits = extend(context, batch, ids, turn.prompt + step, 1);
      [[maybe_unused]] const volatile auto likeliest = std::max_element(logits, logits + vocabulary) - logits;
    }
    const double decoding = watch.lap();
    turns::answer(reading, decoding, {logits, logits + vocabulary}, argv[2]);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama.cpp: %s\n", error.what());
  return 1;
}

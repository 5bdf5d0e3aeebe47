// llama.cpp's side of generate.py and accuracy.py, on two threads. With no arguments, it lists its features.
//   serve MODEL.gguf EXCHANGE_FILE plain|flash|fp32 STATE_FILE
//   quantize FROM.gguf TO.gguf FILE_TYPE [PATTERN TENSOR_TYPE]...    with the types as numbers
#include <llama.h>

#include <cstdio>
#include <exception>
#include <filesystem>
#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "turns.hpp"

namespace {

using Index = std::int64_t;
using Arguments = std::span<char* const>;
constexpr int threads = 2;

void require(bool holds, const std::string& failure) {
  if (!holds) throw std::runtime_error(failure);
}

// Sequences of equal length, and their KV cache.
class Context {
 public:
  Context(llama_model* model, Index sequences, const std::string& attention)
      : sequences_(sequences), vocabulary_(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
    llama_context_params settings = llama_context_default_params();
    settings.n_seq_max = sequences;
    settings.n_ctx = sequences * turns::capacity(sequences);
    settings.n_batch = settings.n_ctx;
    settings.n_threads = settings.n_threads_batch = threads;
    settings.flash_attn_type = attention == "flash" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (attention == "fp32") settings.type_k = settings.type_v = GGML_TYPE_F32;
    context_.reset(llama_init_from_model(model, settings));
    require(context_ != nullptr, "cannot make a context");
    batch_.reset(llama_batch_ext_init(context_.get()));
  }

  Index sequences() const { return sequences_; }

  turns::Answer time(const turns::Turn& turn, const std::string& state_file) {
    if (length_ < turn.kept && turn.kept > turns::long_context / 4) restore(state_file);
    if (length_ < turn.kept) follow_script(turn.kept - length_);
    truncate(turn.kept);
    turns::Stopwatch watch;
    if (turn.prompt > 0) follow_script(turn.prompt);
    for (Index step = 0; step < turn.steps; ++step) follow_script(1);
    turns::Answer answer{watch.lap()};
    for (const auto row : logits_) answer.logits.insert(answer.logits.end(), row.begin(), row.end());
    return answer;
  }

  turns::Answer score(const turns::Turn& turn, std::span<const Index> ids) {
    turns::Answer answer;
    truncate(0);
    for (Index count = turn.prompt; length_ < turn.end(); count = 1) {
      extend(ids.subspan(length_, count), true);
      for (const auto row : logits_) answer.logits.insert(answer.logits.end(), row.begin(), row.end());
    }
    truncate(0);
    return answer;
  }

 private:
  void extend(std::span<const Index> ids, bool all_logits) {
    const Index count = std::ssize(ids) / sequences_;
    std::vector<int> outputs;
    llama_batch_ext_clear(batch_.get());
    for (Index i = 0; i < std::ssize(ids); ++i) {
      const int entry = llama_batch_ext_add_token(batch_.get(), i / count, ids[i]);
      const llama_pos position = length_ + i % count;
      llama_batch_ext_set_pos(batch_.get(), entry, &position);
      if (all_logits || i % count == count - 1) outputs.push_back(entry);
    }
    for (const int entry : outputs) llama_batch_ext_set_output_logits(batch_.get(), entry, true);
    require(llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, batch_.get()) == 0, "llama_process failed");
    length_ += count;
    logits_.clear();
    for (const int entry : outputs) logits_.emplace_back(llama_get_logits_ith(context_.get(), entry), vocabulary_);
  }

  void follow_script(Index count) {
    extend(turns::script(vocabulary_, sequences_, length_, count), false);
    // Quicker than llama.cpp's greedy sampler, which first copies the logits.
    for (const auto row : logits_) {
      float most = row[0];
      for (const float& logit : row) {
        if (logit > most) [[unlikely]] {
          most = logit;
          likeliest_ = &logit - row.data();
        }
      }
    }
  }

  void truncate(Index length) {
    require(llama_memory_seq_rm(llama_get_memory(context_.get()), -1, length, -1), "cannot truncate the cache");
    length_ = length;
  }

  // A long context takes up to a minute to read, so its cache is kept in a file.
  void restore(const std::string& path) {
    if (std::filesystem::exists(path)) {
      truncate(0);
      llama_token none = 0;
      std::size_t count = 0;
      require(llama_state_seq_load_file(context_.get(), path.c_str(), 0, &none, 0, &count) > 0, "cannot read " + path);
      length_ = turns::long_context;
    } else {
      follow_script(turns::long_context - length_);
      const std::string part = path + ".part";
      require(llama_state_seq_save_file(context_.get(), part.c_str(), 0, nullptr, 0) > 0, "cannot write " + part);
      std::filesystem::rename(part, path);
    }
  }

  Index sequences_;
  Index vocabulary_;
  Index length_ = 0;
  volatile Index likeliest_ = 0;
  std::unique_ptr<llama_context, decltype(&llama_free)> context_{nullptr, llama_free};
  std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch_{nullptr, llama_batch_ext_free};
  std::vector<std::span<const float>> logits_;
};

void serve(const std::string& file, const std::string& exchange, const std::string& attention,
           const std::string& state_file) {
  llama_model_params loading = llama_model_default_params();
  // Memory of its own can have huge pages, which a mapped file cannot.
  loading.load_mode = LLAMA_LOAD_MODE_NONE;
  // Repacks the weights for this processor's kernels.
  loading.use_extra_bufts = true;
  llama_model* model = llama_model_load_from_file(file.c_str(), loading);
  require(model != nullptr, "cannot load " + file);
  Context context(model, 1, attention);
  for (turns::Turn turn; (turn = turns::next_turn(std::cin)).verb != turns::Verb::stop;) {
    if (turn.sequences != context.sequences()) context = Context(model, turn.sequences, attention);
    if (turn.verb == turns::Verb::score) {
      context.score(turn, turns::read_tokens(exchange, turn.end())).give(exchange);
    } else {
      context.time(turn, state_file).give(exchange);
    }
  }
}

void quantize(const char* from, const char* to, const char* file_type, Arguments overrides) {
  std::vector<llama_model_tensor_override> types;
  for (std::size_t i = 0; i + 1 < overrides.size(); i += 2) {
    types.push_back({overrides[i], static_cast<ggml_type>(std::stoi(overrides[i + 1]))});
  }
  types.push_back({nullptr, GGML_TYPE_COUNT});
  llama_model_quantize_params settings = llama_model_quantize_default_params();
  settings.nthread = threads;
  settings.ftype = static_cast<llama_ftype>(std::stoi(file_type));
  settings.tt_overrides = types.data();
  require(llama_model_quantize(from, to, &settings) == 0, std::string("cannot quantise ") + from);
}

}  // namespace

int main(int argc, char** argv) try {
  llama_log_set([](ggml_log_level level, const char* text,
                   void*) { std::fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); },
                nullptr);
  llama_backend_init();
  const std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "serve" && argc == 6) {
    serve(argv[2], argv[3], argv[4], argv[5]);
  } else if (mode == "quantize" && argc >= 5) {
    quantize(argv[2], argv[3], argv[4], Arguments(argv + 5, argv + argc));
  } else {
    require(argc == 1, "the arguments are listed in peer.cpp");
    std::puts(llama_print_system_info());
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama.cpp: %s\n", error.what());
  return 1;
}

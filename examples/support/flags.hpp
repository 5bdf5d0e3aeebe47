// Reads `--name value` and `--name=value` from a command line, for a program that cannot spare CLI11's build time.
#pragma once

#include <charconv>
#include <concepts>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/core/error.hpp"

namespace example {

class Flags {
 public:
  explicit Flags(std::string usage) : help_(std::move(usage) + "\n\nOptions:\n") {
    add("--help", "", "Print this and exit", {});
  }

  void text(const char* name, const char* kind, std::string& value, const char* help) {
    add(name, kind, help, [&value](std::string_view given) { value = given; });
  }

  template <class T>
    requires std::integral<T> || std::same_as<T, double>
  void number(const char* name, T& value, std::type_identity_t<T> least, std::type_identity_t<T> most,
              const char* help) {
    add(name, std::integral<T> ? "N" : "X", help, [=, &value](std::string_view given) {
      if (read_all(std::string(given), value) && value >= least && value <= most) return;
      refuse(name, std::string(std::integral<T> ? "takes a whole number from " : "takes a number from ") +
                       written(least) + " to " + written(most) + ", not '" + std::string(given) + "'");
    });
  }

  void toggle(const char* name, bool& value, const char* help) {
    add(name, "", help, [&value](std::string_view /*given*/) { value = true; });
  }

  // Returns false if it has printed the help instead. Throws for a flag that is unknown, repeated or without its value.
  TYPESHARD_COLD bool parse(int argc, char** argv) {
    for (int i = 1; i < argc; ++i) {
      const std::string_view word = argv[i];
      if (word == "--help" || word == "-h") {
        std::fputs(help_.c_str(), stdout);
        return false;
      }
      const std::string_view name = word.substr(0, word.find('='));
      const bool is_joined = name.size() < word.size();
      Flag& flag = find(name);
      if (std::exchange(flag.is_given, true)) refuse(name, "is given twice");
      if (is_joined && !flag.takes_value) refuse(name, "takes no value");
      if (flag.takes_value && !is_joined && ++i == argc) refuse(name, "needs a value");
      flag.read(is_joined ? word.substr(name.size() + 1) : argv[i]);
    }
    return true;
  }

  bool has(std::string_view name) { return find(name).is_given; }

  [[noreturn]] TYPESHARD_COLD static void refuse(std::string_view name, const std::string& problem) {
    throw typeshard::Error(std::string(name) + " " + problem + "; see --help");
  }

 private:
  struct Flag {
    std::string_view name;
    bool takes_value;
    std::function<void(std::string_view)> read;
    bool is_given = false;
  };

  TYPESHARD_COLD void add(const char* name, const char* kind, const char* help,
                          std::function<void(std::string_view)> read) {
    char label[80];
    std::snprintf(label, sizeof label, "  %-24s  ", (std::string(name) + " " + kind).c_str());
    help_.append(label).append(help).append("\n");
    flags_.push_back({name, *kind != '\0', std::move(read)});
  }

  TYPESHARD_COLD Flag& find(std::string_view name) {
    for (Flag& flag : flags_) {
      if (flag.name == name) return flag;
    }
    refuse(name, "is not an option");
  }

  static bool read_all(const std::string& text, std::integral auto& value) {
    const auto read = std::from_chars(text.data(), text.data() + text.size(), value);
    return read.ec == std::errc{} && read.ptr == text.data() + text.size();
  }

  // Not every standard library has from_chars for doubles.
  static bool read_all(const std::string& text, double& value) {
    char* end = nullptr;
    value = std::strtod(text.c_str(), &end);
    return !text.empty() && *end == '\0';
  }

  static std::string written(auto number) {
    char digits[32];
    return {digits, std::to_chars(digits, digits + sizeof digits, number).ptr};
  }

  std::string help_;
  std::vector<Flag> flags_;
};

}  // namespace example

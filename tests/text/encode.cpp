// Prints the ids of texts, for tests/tools/tokenizer_test.py. Each text on standard input follows a line with its size.
#include <exception>
#include <iostream>
#include <string>

#include "../../examples/text/tokenizer.hpp"

int main(int argc, char** argv) try {
  std::ios::sync_with_stdio(false);
  const text::Tokenizer tokenizer(argc > 1 ? argv[1] : "");
  for (std::streamsize size = 0; std::cin >> size && std::cin.ignore();) {
    std::string utf8(static_cast<std::size_t>(size), '\0');
    std::cin.read(utf8.data(), size);
    for (const text::Index id : tokenizer.encode(utf8)) std::cout << id << ' ';
    std::cout << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

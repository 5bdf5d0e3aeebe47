#!/usr/bin/env python3
"""Shows that interface.py finds the names in each kind of declaration, and each kind of wrong include."""

import unittest

import interface

HEADER = """
#define TYPESHARD_MAKE(name) \\
  struct name {};
namespace typeshard {
namespace detail {
struct Hidden { int secret; };
struct Base { int inherited() const { return '}'; } };
struct Returned {
  /// Met as a result.
  int met;
};
}
TYPESHARD_MAKE(made)
template <class T, bool B = (1 > 0)>
  requires(sizeof(T) > 1)
class Box : public detail::Base {
  int hidden_ = 0;
 public:
  using item_type = std::pair<T, int>;
  using Base::Base;
  explicit(B) Box(T x) : first{x}, second{} {}
  explicit operator bool() const { return "};"; }
  bool operator<(const Box&) const;
  double first = 1, second = 2;
  T left, right;
 private:
  friend int peek(const Box& box) { return box.hidden_; }
};
enum class Kind : int { one = 1, two };
template <class T> inline constexpr bool flag = T::value < 2;
template <class T> concept Small = requires(T x) { x.size(); };
template <int N = 1> [[nodiscard]] std::vector<int> make(int x = 0) { struct Local {}; return {x}; }
namespace op { struct tag { int internal; }; }
}
"""
ORDER = "| `low/` | a |\n| `middle/`, `high/peer/` | b |\n| `high/` | c |\n| `backend/cuda/` | d |\n"


class InterfaceTest(unittest.TestCase):
    def test_names(self):
        members = ["inherited", "item_type", "first", "second", "left", "right"]
        others = ["Box", "Kind", "Kind::one", "Kind::two", "flag", "Small", "make", "op::tag", "detail::Returned::met"]
        self.assertCountEqual(interface.public_names({"a": HEADER}), [f"Box::{name}" for name in members] + others)

    def test_a_name_counts_only_in_code_font(self):
        headers = {"a": "namespace typeshard { struct Known { int member; }; int other(); }"}
        self.assertEqual(interface.undocumented(headers, ["`Known{.member}`", "```cpp\nother();\n```"]), [])
        self.assertEqual(len(interface.undocumented(headers, ["`Known`, with a member, and `another`"])), 2)

    def test_order(self):
        def problems(header, included):
            headers = {header: f'#include "{included}"'} | ({included: ""} if "/" in included else {})
            return len(interface.against_the_order(headers, ORDER))

        self.assertEqual(problems("typeshard/high/b.hpp", "typeshard/middle/a.hpp"), 0)
        self.assertEqual(problems("typeshard/low/b.hpp", "typeshard/middle/a.hpp"), 1)
        self.assertEqual(problems("typeshard/high/b.hpp", "typeshard/top.hpp"), 1)
        self.assertEqual(problems("typeshard/unlisted/b.hpp", "vector"), 1)
        self.assertEqual(problems("typeshard/high/unlisted/b.hpp", "vector"), 1)
        self.assertEqual(problems("typeshard/middle/a.hpp", "typeshard/high/peer/b.hpp"), 0)
        self.assertEqual(problems("typeshard/high/peer/b.hpp", "typeshard/high/a.hpp"), 1)
        self.assertEqual(problems("typeshard/low/a.cuh", "typeshard/backend/cuda/b.hpp"), 0)
        self.assertEqual(problems("typeshard/low/a.hpp", "typeshard/low/a.cuh"), 1)

    def test_standard_library(self):
        def problems(text):
            return len(interface.beyond_the_standard({"core": '#include "a.hpp"', "a.hpp": text}, ["core"]))

        self.assertEqual(problems("#include <vector>\n#ifdef __linux__\n#include <sched.h>\n#endif"), 0)
        self.assertEqual(problems("#if A\n#endif\n#include <mpi.h>\n#include <future>"), 2)


if __name__ == "__main__":
    unittest.main()

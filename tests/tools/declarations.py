"""Reads what the headers declare: enough C++ to tell names, namespaces, classes and access apart."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

NOT_CODE = re.compile(
    r'(?P<comment>///)[^\n]*|//[^\n]*|/\*[\s\S]*?\*/|R"\([\s\S]*?\)"|"(?:[^"\\\n]|\\.)*"|'
    r"(?<!\w)'(?:[^'\\\n]|\\.)+'|^[ \t]*#(?:.*\\\n)*.*",
    re.MULTILINE,
)
TOKEN = re.compile(r"///|operator\s*(?:\(\)|\[\]|[^\w\s(]+)|\w+|::|->|\S")
CLOSERS = {"(": ")", "[": "]", "{": "}"}
NOT_FUNCTIONS = {"requires", "decltype", "explicit", "noexcept", "alignas", "sizeof"}
TYPES = ("class", "struct", "enum")
ACCESS = {"public", "protected", "private"}


@dataclass
class Group:
    """The tokens between a pair of brackets."""

    opener: str
    tokens: list[str | Group]


@dataclass
class Declaration:
    name: str
    # The enclosing namespaces; empty for a member.
    scope: tuple[str, ...] = ()
    # Whether a `///` comment comes before it.
    has_comment: bool = False
    # Public ones only, or enumerators.
    members: list[Declaration] = field(default_factory=list)
    # Its public bases.
    bases: list[str] = field(default_factory=list)


def grouped(tokens: Iterator[str], closer: str = "") -> list[str | Group]:
    found: list[str | Group] = []
    for token in tokens:
        if token == closer:
            break
        found.append(Group(token, grouped(tokens, CLOSERS[token])) if token in CLOSERS else token)
    return found


def opens(token: str | Group | None, opener: str) -> bool:
    return isinstance(token, Group) and token.opener == opener


def is_word(token: str | Group | None) -> bool:
    return isinstance(token, str) and re.match(r"[A-Za-z_]", token) is not None


def head_of(statement: list[str | Group]) -> list[str | Group]:
    """What comes before any initialiser, without template parameters and arguments."""
    head: list[str | Group] = []
    depth = 0
    for token in statement:
        if token == "<" or (token == ">" and depth):
            depth += 1 if token == "<" else -1
        elif token == "=" and not depth:
            break
        elif not depth and token not in ("///", "template"):
            head.append(token)
    return head


def function_name(head: list[str | Group]) -> str:
    for before, token, after in zip(["", *head], head, head[1:], strict=False):
        if is_word(token) and opens(after, "(") and token not in NOT_FUNCTIONS:
            return "operator" if before == "operator" else str(token)
    return ""


def statements(tokens: list[str | Group]) -> Iterator[list[str | Group]]:
    current: list[str | Group] = []
    for token, after in zip(tokens, [*tokens[1:], None], strict=False):
        current.append(token)
        has_ended = token == ";" or (token == ":" and len(current) > 1 and str(current[-2]) in ACCESS)
        if opens(token, "{") and after not in (",", ";") and not opens(after, "{"):
            head = head_of(current)
            has_ended = "namespace" in head or (head[-1:] == [token] and function_name(head) != "")
        # The use of a macro needs no semicolon.
        if opens(token, "(") and len(current) > 1 and re.fullmatch(r"TYPESHARD_\w+", str(current[-2])):
            current = []
        elif has_ended:
            yield current
            current = []


def read_type(head: list[str | Group]) -> Declaration:
    start = max(at for at, token in enumerate(head) if token in TYPES)
    words = [str(token) for token in head[start + 1 :] if is_word(token)]
    body = next((token for token in reversed(head) if isinstance(token, Group)), Group("{", []))
    if "enum" in head:
        tokens = [token for token in body.tokens if token != "///"]
        names = [str(token) for before, token in zip([",", *tokens], tokens, strict=False) if before == ","]
        return Declaration(words[0], members=[Declaration(name) for name in names])
    members = [member for member in read_scope(body.tokens, (), "struct" in head) if member.name != words[0]]
    # In `A<T>::B`, the base is B.
    bases = [str(token) for token, after in zip(head, head[1:], strict=False) if token in words[1:] and after != "::"]
    return Declaration(words[0], members=members, bases=bases if "struct" in head or "public" in head else [])


def read_variables(head: list[str | Group], statement: list[str | Group]) -> list[Declaration]:
    """Of `int a;`, `int a, b;` or `int a = 1, b = 2;`."""
    names = [token for token in head if is_word(token)][-1 - head.count(",") :]
    rest = statement[statement.index(head[-1]) :]
    names += [name for *around, name in zip(rest, rest[2:], rest[1:], strict=False) if around == [",", "="]]
    return [Declaration(str(name)) for name in names]


def read_statement(statement: list[str | Group]) -> list[Declaration]:
    head = head_of(statement)
    name = function_name(head)
    if name == "static_assert" or name.startswith("operator") or "~" in head or (not name and "friend" in head):
        return []
    if "using" in head:
        return [Declaration(str(head[-1]))] if is_word(head[-1]) else []
    if name:
        # A friend that takes no part in the interface says so by having no comment.
        return [] if "friend" in head and "///" not in statement else [Declaration(name)]
    if any(word in head for word in TYPES):
        return [read_type(head)] if opens(head[-2], "{") else []
    return read_variables(head, statement)


def read_scope(tokens: list[str | Group], scope: tuple[str, ...], is_public: bool = True) -> Iterator[Declaration]:
    for statement in statements(tokens):
        last = statement[-1]
        if last == ":":
            is_public = statement[-2] == "public"
        elif "namespace" in statement and isinstance(last, Group):
            inner = [str(token) for token in statement[statement.index("namespace") + 1 :] if is_word(token)]
            yield from read_scope(last.tokens, (*scope, *inner))
        elif is_public:
            for declaration in read_statement(statement):
                declaration.scope, declaration.has_comment = scope, "///" in statement
                yield declaration


def read_header(text: str) -> list[Declaration]:
    code = NOT_CODE.sub(lambda match: " /// " if match["comment"] else " ", text)
    return list(read_scope(grouped(iter(TOKEN.findall(code))), ()))

"""Splits one line of a formula into tokens, as people type and paste it."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..errors import ParseError

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_SUBSCRIPTS = "₀₁₂₃₄₅₆₇₈₉"
_PLAIN = str.maketrans(
    {
        **dict.fromkeys("−–‐‑⁻", "-"),
        **dict.fromkeys("×·⋅∙∗", "*"),
        **dict.fromkeys("÷∕⁄", "/"),
        "⁺": "+",
        **{mark: str(digit) for digit, mark in enumerate(_SUPERSCRIPTS)},
    }
)
_SPACE = re.compile(r"[\s\ufeff\u200b\u2060]*")
_PATTERNS = {
    "number": re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+−]?[0-9]+)?"),
    "superscript": re.compile(f"[⁺⁻]?[{_SUPERSCRIPTS}]+"),
}
_RESPELLED = {"**": "^", "<=": "<=", ">=": ">=", "≤": "<=", "≥": ">="}
_HINTS = {
    **dict.fromkeys("[]{}", "Use round brackets."),
    "=": "Give only the expression: no assignment or equation. As a condition, write Eq(x, y).",
    "\ufffd": "Save the file as UTF-8.",
    ";": "Give each expression its own line or argument.",
    "\\": "Write plain text, not LaTeX.",
    ".": "Write function names without a prefix: sin(x), not np.sin(x).",
}
_EXCERPT = 60  # characters shown on either side of a fault


@dataclass(frozen=True)
class Source:
    """One line, and where it came from."""

    text: str
    origin: str

    def error(self, column: int, problem: str, remediation: str) -> ParseError:
        return ParseError(self.point_at(column, problem), remediation)

    def point_at(self, column: int, problem: str) -> str:
        start, stop = max(0, column - _EXCERPT), column + _EXCERPT
        before = ("..." if start else "") + _printable(self.text[start:column])
        after = _printable(self.text[column:stop]) + ("..." if stop < len(self.text) else "")
        indent = " " * sum(map(_terminal_width, before))
        place = f"{self.origin}, column {column + 1}"
        return f"{place}: {problem}\n  {before}{after}\n  {indent}^"


class Token(NamedTuple):
    kind: Literal["number", "superscript", "name", "symbol", "end"]
    text: str  # signs and digits in ASCII
    column: int


def tokenize(source: Source) -> Iterator[Token]:
    """The tokens before any comment, and then an end token."""
    text, stop = source.text, 0
    while True:
        space = _SPACE.match(text, stop)
        column = space.end() if space else stop
        if column == len(text) or text[column] == "#":
            yield Token("end", "", stop)
            return
        token, stop = _token_at(source, column)
        yield token


def _token_at(source: Source, column: int) -> tuple[Token, int]:
    text = source.text
    if match := _PATTERNS["number"].match(text, column):
        return Token("number", match[0].translate(_PLAIN), column), match.end()
    if match := _PATTERNS["superscript"].match(text, column):
        return Token("superscript", match[0].translate(_PLAIN), column), match.end()
    character, stop = text[column], column + 1
    for written, meant in _RESPELLED.items():
        if text.startswith(written, column):
            return Token("symbol", meant, column), column + len(written)
    if (plain := character.translate(_PLAIN)) in "+-*/^(),<>&|~":
        return Token("symbol", plain, column), stop
    if character == "√":
        return Token("name", "sqrt", column), stop
    if _is_letter(character):
        while stop < len(text) and _continues_name(text[stop]):
            stop += 1
        name = unicodedata.normalize("NFC", text[column:stop])
        return Token("name", "pi" if name == "π" else name, column), stop
    hint = _HINTS.get(character, "Use numbers, names, functions, round brackets and + - * / ^.")
    raise source.error(column, f"unexpected character {character!r}", hint)


def _is_letter(character: str) -> bool:
    # Raised letters are left out: xⁿ means a power, and must not pass for a name.
    raised = unicodedata.decomposition(character).startswith("<super>")
    return character == "_" or (character.isalpha() and not raised)


def _continues_name(character: str) -> bool:
    accent = unicodedata.category(character) == "Mn"
    return _is_letter(character) or accent or character in "0123456789" + _SUBSCRIPTS


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _terminal_width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1

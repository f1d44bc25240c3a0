"""Splits one line of a formula into tokens, as people type and paste it."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from alkajit.errors import ParseError
from alkajit.support.limits import OPERATIONS, OUTPUTS

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_SUBSCRIPTS = "₀₁₂₃₄₅₆₇₈₉"
# Every spelling of an operator or a bracket, with its ASCII form.
_OPERATORS = {
    "**": "^",
    **{symbol: symbol for symbol in ("<=", ">=", *"+-*/^(),<>&|~")},
    **dict.fromkeys("−–‐‑⁻", "-"),
    **dict.fromkeys("×·⋅∙∗", "*"),
    **dict.fromkeys("÷∕⁄", "/"),
    **{"⁺": "+", "≤": "<=", "≥": ">="},
}
_TO_ASCII = str.maketrans(f"{_SUPERSCRIPTS}⁺⁻−", "0123456789+--")
_SPACES = r"\s\ufeff\u200b\u2060"
_OPERATOR = "|".join(map(re.escape, _OPERATORS))
_TOKEN = re.compile(
    rf"[{_SPACES}]*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+−]?[0-9]+)?)"
    rf"|(?P<superscript>[⁺⁻]?[{_SUPERSCRIPTS}]+)|(?P<symbol>{_OPERATOR})|(?P<end>#|\Z)|(?P<name>[A-Za-z0-9_]*))"
)
_OPERAND_AND_OPERATOR = re.compile(
    rf"([^#{re.escape(''.join(sign[0] for sign in _OPERATORS))}]*+)({_OPERATOR})"
)
_LINE_BREAKS = ("\r\n", "\r", "\x85", "\u2028", "\u2029")
_NONBLANK_LINE = re.compile(rf"^(?:(?!\n)[{_SPACES}])*+[^{_SPACES}#].*", re.MULTILINE)
_MAX_NAME_LENGTH = 10_000  # characters. Normalising a run of accents takes quadratic time.
_HINTS = {
    **dict.fromkeys("[]{}", "Use round brackets."),
    "=": "Give only the expression: no assignment or equation. As a condition, write Eq(x, y).",
    "!": "Write factorial(x), or as a condition Ne(x, y).",
    "\ufffd": "Save the file as UTF-8.",
    ";": "Give each expression its own line or argument.",
    "\\": "Write plain text, not LaTeX.",
    ".": "Write function names without a prefix: sin(x), not np.sin(x).",
}
_EXCERPT = 60  # characters shown on either side of a fault


@dataclass(frozen=True)
class Source:
    """One line of input text, and its origin for error messages."""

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
    """A token, and the column at which it starts."""

    kind: Literal["number", "superscript", "name", "symbol", "end"]
    text: str  # operators and digits in ASCII
    column: int


def filled_lines(text: str, origin: str, is_file: bool) -> list[Source]:
    """Split text into lines, dropping those that are blank or only a comment."""
    for line_break in _LINE_BREAKS:
        text = text.replace(line_break, "\n")
    OUTPUTS.check(sum(1 for _ in itertools.islice(_NONBLANK_LINE.finditer(text), OUTPUTS.most + 1)), origin)
    is_numbered = is_file or "\n" in text
    lines, number, start = [], 1, 0
    for match in _NONBLANK_LINE.finditer(text):
        number, start = number + text.count("\n", start, match.start()), match.start()
        lines.append(Source(match[0], f"{origin}, line {number}" if is_numbered else origin))
    return lines


def _operands_and_operators(source: Source) -> Iterator[tuple[str, str]]:
    """Yield each operator with the unchecked text before it, several times faster than `tokenize`."""
    stop = 0
    while match := _OPERAND_AND_OPERATOR.match(source.text, stop):
        stop = match.end()
        yield match[1], _OPERATORS[match[2]]


def tokenize(source: Source) -> Iterator[Token]:
    """Yield the tokens before any comment, and then an end token."""
    stop = 0
    while (match := _TOKEN.match(source.text, stop)) and match.lastgroup != "end":
        kind: Any = match.lastgroup
        text, (column, stop) = match[kind], match.span(kind)
        if kind == "name":
            text, stop = _name_at(source, column, stop)
        else:
            text = _OPERATORS[text] if kind == "symbol" else text.translate(_TO_ASCII)
        yield Token(kind, text, column)
    yield Token("end", "", stop)


def _name_at(source: Source, column: int, stop: int) -> tuple[str, int]:
    """Scan the name that starts at `column`, going on from column `stop`. Return it and its end."""
    text, first = source.text, source.text[column]
    if first == "√":
        if (following := _TOKEN.match(text, column + 1)) and following["symbol"] == "(":
            return "sqrt", column + 1
        raise source.error(column, "a bracket must follow √", "Write √(x), which shows where the root ends.")
    if stop == column and not _is_letter(first):
        hint = _HINTS.get(first, "Use numbers, names, functions, round brackets and + - * / ^.")
        raise source.error(column, f"unexpected character {first!r}", hint)
    while stop < len(text) and stop - column <= _MAX_NAME_LENGTH and _continues_name(text[stop]):
        stop += 1
    if stop - column > _MAX_NAME_LENGTH:
        raise source.error(column, f"this name has over {_MAX_NAME_LENGTH:,} characters", "Shorten it.")
    name = unicodedata.normalize("NFC", text[column:stop])
    return "pi" if name == "π" else name, stop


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


def check_text(sources: Sequence[Source]) -> None:
    """Raise if the text exceeds the operation limit. Subexpressions are hashed, so repeats count once."""
    if sum(len(source.text) for source in sources) <= OPERATIONS.most:
        return
    seen: set[int] = set()
    for source in sources:
        outside: list[tuple[int, int]] = []
        total = term = 0
        for operand, symbol in _operands_and_operators(source):
            term = hash((term, operand, symbol))
            if symbol == "(":
                outside.append((total, term))
                total = term = 0
            elif symbol == ")" and outside:
                inside, (total, term) = (total, term), outside.pop()
                seen.add(term := hash((term, inside)))
            elif symbol in "+-,":
                seen.add(total := hash((total, term)))
                term = 0
            else:
                seen.add(term)
            OPERATIONS.check(len(seen) + len(outside))

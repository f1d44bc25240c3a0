"""HTML for notebooks. Users' text is escaped, and lies in <code> or <pre>, which MathJax leaves alone."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy as sp
from sympy.printing.latex import greek_letters_set

from alkajit.frontend.formula import Formula
from alkajit.frontend.reading.sympy_dag import may_take_for_ever, small_tree
from alkajit.support import locks
from .summary import LONGEST_LIST, Line, clipped, lines_of

_MAX_NODES_PRINTED, _MAX_NODES_TYPESET = 1000, 250
_LONGEST_TEXT, _LONGEST_LATEX = 600, 1500
_MAX_FOLDED_LINES, _LONGEST_FOLDED = 500, 25_000
_MAX_TYPESET_EXPONENT = 1000
_LEFT = 'style="text-align: left"'

# SymPy copies names into LaTeX as they are. So a formula is typeset only if they hold nothing but these.
_LETTERS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega varepsilon varphi vartheta ell hbar"
_DECORATIONS = "bar ddot dot hat tilde vec prime mathbf mathcal mathrm text"
_COMMANDS = {*greek_letters_set, *_LETTERS.split(), *_DECORATIONS.split()}
_COMMAND = re.compile(r"\\([A-Za-z]+)")
_PLAIN_NAME = re.compile(r"[\w^{}'+,. -]*")
_INNERMOST_BRACES = re.compile(r"\{[^{}]*\}")


def function_html(signature: str, formula: Formula, facts: Mapping[str, str]) -> str:
    """Render a function's signature, formulas and `facts` as a table."""
    lines, left_out = lines_of(formula, _MAX_NODES_PRINTED)
    rows = [(_code(line.label) if line.label else "Formula", _formula(line)) for line in lines]
    rows += [("", f"and {left_out:,} more")] * bool(left_out)
    rows += [(name, _code(text)) for name, text in facts.items() if text]
    body = "".join(f"<tr><th {_LEFT}>{label}</th><td {_LEFT}>{cell}</td></tr>" for label, cell in rows)
    return f"<div>{_code(clipped(signature, LONGEST_LIST))}<table>{body}</table></div>"


def report_html(title: str, rows: Iterable[Sequence[str]], notes: Iterable[str], ptx: str) -> str:
    """Render a report of `explain`. The first row is the table's head."""
    head, *rest = ([html.escape(cell) for cell in row] for row in rows)
    table = f"<thead>{_row('th', head)}</thead><tbody>{''.join(_row('td', row) for row in rest)}</tbody>"
    items = "".join(f"<li>{html.escape(note)}</li>" for note in notes)
    return f"<div>{_code(title)}<table>{table}</table><ul>{items}</ul>{folded_ptx(ptx)}</div>"


def folded_ptx(ptx: str) -> str:
    """Render the start of the PTX in a collapsed <details> element."""
    lines = ptx.count("\n")
    shown = "".join(ptx[:_LONGEST_FOLDED].splitlines(keepends=True)[:_MAX_FOLDED_LINES])
    rest = "\n... (the attribute .ptx has all of it)" if len(shown) < len(ptx) else ""
    return f"<details><summary>PTX, {lines:,} lines</summary><pre>{html.escape(shown)}{rest}</pre></details>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _code(text: str) -> str:
    return f"<code>{html.escape(text)}</code>"


def _formula(line: Line) -> str:
    text = _code(clipped(line.text, _LONGEST_TEXT))
    if not (latex := _latex(line.expr)):
        return text
    # The text is there to be copied, and for viewers that do not typeset HTML.
    return rf"$\displaystyle {html.escape(latex)}$<details><summary>as text</summary>{text}</details>"


def _latex(expr: Any) -> str | None:
    tree = None if expr is None else small_tree(expr, _MAX_NODES_TYPESET)
    if tree is None or not all(map(_may_be_typeset, tree)):
        return None
    try:
        with locks.SYMPY:  # to order terms, SymPy evaluates their constants
            latex: str = sp.latex(expr, order="none" if any(map(may_take_for_ever, tree)) else None)
    except Exception:  # SymPy's printer raises all kinds for what it has not foreseen
        return None
    return latex if len(latex) <= _LONGEST_LATEX else None


def _may_be_typeset(node: Any) -> bool:
    # The printer works out the powers that it moves into a denominator.
    if isinstance(node, sp.Pow) and node.exp.is_Number and node.base.is_number:
        return node.exp.is_finite is True and bool(abs(node.exp) <= _MAX_TYPESET_EXPONENT)
    name = node.name if isinstance(node, sp.Symbol | sp.MatrixSymbol | sp.core.symbol.Str) else ""
    return _is_harmless(name) and _is_harmless(type(node).__name__)


def _is_harmless(name: str) -> bool:
    if len(name) > _LONGEST_TEXT or not _COMMANDS.issuperset(_COMMAND.findall(name)):
        return False
    if not _PLAIN_NAME.fullmatch(_COMMAND.sub("", name)):
        return False
    while _INNERMOST_BRACES.search(name):
        name = _INNERMOST_BRACES.sub("", name)
    return "{" not in name and "}" not in name

"""`improve` for a formula given as text. The parser can read the result back."""

from collections.abc import Collection, Mapping
from typing import Any

import sympy as sp
from sympy.printing.str import StrPrinter

from alkajit.frontend.text.parser import parse
from alkajit.frontend.text.tokens import Source, tokenize
from alkajit.frontend.to_sympy import to_sympy
from alkajit.ir.analysis.error_bounds import Floats
from alkajit.ir.analysis.ranges import Range
from . import improved
from .constants import ExactConstantBuilder, ExactConstants
from .limits import check_program


def improved_text(source: Source, domain: Mapping[str, Range]) -> tuple[str, str]:
    """The improved formula as text, and a line that reports its error."""
    constants, variables, written = ExactConstants(), sorted(domain), source.text.partition("#")[0].strip()
    program = parse([source], variables, ExactConstantBuilder(constants)).program
    if not program.inputs:
        return written, "a constant, which is rounded once"
    check_program(program, {token.text for token in tokenize(source)})
    symbols = list(map(sp.Symbol, variables))
    (expr,) = to_sympy(program, symbols, constants, kept=range(len(program.nodes)))
    result, before, after = improved(expr, program, symbols, [domain[name] for name in variables], constants)
    if result is expr:
        return written, f"{_summary(before)}; no better form was found"
    return _Printer(variables).doprint(result), f"before, {_summary(before)}; after, {_summary(after)}"


def _summary(bits: Floats) -> str:
    return f"{bits.mean():.1f} bits lost on average and {bits.max():.1f} at worst"


class _Printer(StrPrinter):  # type: ignore[misc]
    """Prints a result for the text parser, with terms unsorted and no constant that a variable shadows."""

    def __init__(self, variables: Collection[str]) -> None:
        super().__init__({"order": "none", "full_prec": False})  # the order in which `lambdify` adds terms
        self._variables = variables

    def _print_Exp1(self, expr: Any) -> str:
        return "exp(1)"

    def _print_Pi(self, expr: Any) -> str:
        return "acos(-1)" if "pi" in self._variables else "pi"

    def _print_BooleanTrue(self, expr: Any) -> str:
        return "0 < 1" if "True" in self._variables else "True"

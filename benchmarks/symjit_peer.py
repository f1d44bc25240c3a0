"""symjit, a peer that emits machine code without LLVM, and so starts quickly. It needs Python 3.12."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import sympy as sp

from .peers import Call, core_count
from .workloads import Workload

_UNIT = sp.Symbol("imaginary_unit")  # symjit reads only real constants
_FEWEST_SHARED_POINTS = 2**12  # with fewer, threads cost more than they save


def _name_shared(exprs: list[sp.Expr]) -> tuple[dict[sp.Symbol, sp.Expr], list[sp.Expr], bool]:
    """Name the nodes that are used twice, several times more quickly than `sympy.cse`. Also look for `I`."""
    uses, pending = Counter[sp.Expr](), list(exprs)
    while pending:
        uses[e := pending.pop()] += 1
        pending.extend(e.args if uses[e] == 1 else ())
    named: dict[sp.Symbol, sp.Expr] = {}

    @functools.cache
    def visit(e: sp.Expr) -> sp.Expr:
        if not e.args:
            return _UNIT if e is sp.I else e
        args = tuple(map(visit, e.args))
        new = e if args == e.args else e.func(*args, evaluate=False)
        if uses[e] == 1:
            return new
        named[symbol := sp.Symbol(f"__t{len(named)}")] = new
        return symbol

    return named, [visit(e) for e in exprs], sp.I in uses


def symjit_simd(w: Workload, inputs: list[Any]) -> Call:
    """symjit, in float64 only. It reads expressions as trees, so shared nodes become hidden observables."""
    import symjit

    named, outputs, is_complex = _name_shared(w.exprs)
    f = symjit.compile_func(
        list(w.arrays),
        [*named.values(), *outputs],
        params=[*w.scalars, *[_UNIT] * is_complex],
        obs=[*named, *sp.symbols(f"out0:{len(outputs)}")],
        dtype="complex128" if is_complex else "float64",
        use_threads=core_count() > 1 and inputs[0].size >= _FEWEST_SHARED_POINTS,
        enable_simd512=True,
    )
    values = [*(value + 0j for value in inputs), 1j] if is_complex else inputs
    return (lambda: [output.real for output in f(*values)]) if is_complex else lambda: f(*values)

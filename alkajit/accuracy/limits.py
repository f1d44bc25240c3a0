"""Checks that a formula can be improved. Size matters, since SymPy walks the resulting tree by recursion."""

from collections.abc import Collection

import sympy as sp

from alkajit.errors import UnsupportedError
from alkajit.frontend.functions.special import SPECIAL
from alkajit.frontend.reading.sympy_dag import is_small
from alkajit.frontend.to_sympy import FORMS
from alkajit.ir import Op, Program

MAX_NODES = 2000
_DEEPEST_NESTING = 60


def check_expression(expr: sp.Basic) -> None:
    _check(is_small(expr, MAX_NODES))


def check_program(program: Program, called: Collection[str]) -> None:
    """Raise if `improve` cannot take the program's size or operations. `called` has its function names."""
    unsupported = {op for op, args, *_ in program.nodes if args and not (op.spec.exact and op in FORMS)}
    if unsupported:
        culprits = SPECIAL.keys() & called or {op.name.lower() for op in unsupported}
        raise UnsupportedError(
            f"improve does not support {', '.join(sorted(culprits))}",
            "Replace the call by a symbol with a range of its own, and substitute it back afterwards.",
        )
    sizes: list[int] = []
    depths: list[int] = []
    for op, args, *_ in program.nodes:
        sizes.append(1 + sum(sizes[arg] for arg in set(args)))
        joins = {arg for arg in args if op in (Op.ADD, Op.MUL) and program.nodes[arg].op is op}
        depths.append(max([depths[arg] + (arg not in joins) for arg in args], default=0))
        _check(sizes[-1] <= 2 * MAX_NODES and depths[-1] <= 2 * _DEEPEST_NESTING)


def _check(is_within_limits: bool) -> None:
    if not is_within_limits:
        raise UnsupportedError(
            f"the formula is too large to improve: as a tree it has over {MAX_NODES:,} nodes, "
            f"or over {_DEEPEST_NESTING} levels",
            "Improve the parts that lose accuracy one by one, each with the ranges of its own inputs.",
        )

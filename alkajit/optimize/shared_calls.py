"""Computes a function and its derivative from one call, as for x**a and x**(a - 1), or sinh and cosh.

Each form is accurate wherever the two calls are: at 0, at infinity, and up to where they overflow.
"""

import functools
import math
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from alkajit.ir import Constant, Op, Program, Term
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import inside_factors
from alkajit.ir.analysis.sensitivity import must_keep_rounding, ranges_of
from alkajit.ir.constants import MAX_DEGREE, add, fold
from alkajit.ir.terms import Operand
from .algebra.exponentials import EXPONENT_BOUND
from .precision.integers import Integers, integer_nodes
from .rewriting import Replacements, apply_replacements

_ONE, _MINUS_ONE = Constant.of(1), Constant.of(-1)
_MAX_STEPS = 3  # between the exponents of powers that share a call. Each adds a rounding.
_LARGE_SINH = 2.0**27  # from here on, cosh rounds to the size of sinh


def share_powers(
    program: Program, scalars: Container[int], integers: Integers, dtype: np.dtype[Any]
) -> Program:
    """Compute x**a, x**(a - 1) and so on from one of them, where reassociation does not."""
    if len(powers := program.positions(Op.POW)) < 2:
        return program
    nodes = program.nodes
    found = {(nodes[at].args[0], nodes[nodes[at].args[1]].constant or nodes[at].args[1]): at for at in powers}
    families: dict[int, dict[int, int]] = {}  # by the highest power, how far each member's exponent is below
    for (base, exponent), position in found.items():
        higher = list(enumerate(_exponents_above(program, exponent), 1))
        for steps, above in reversed(higher):
            if (highest := found.get((base, above))) is not None:
                families.setdefault(highest, {highest: 0})[position] = steps
                break
    if not families:
        return program
    masks = dependences(program, lambda number: number not in scalars, 1)
    exact = integer_nodes(program, integers) if integers else ()
    replacements, even_from = Replacements(), 2.0 ** (np.finfo(dtype).nmant + 1)
    for highest, members in families.items():
        # Scalars are hoisted, and the powers of a loop's index follow recurrences.
        is_called = masks[highest] and masks[nodes[highest].args[1]] <= 1 and highest not in exact
        if is_called and all(_may_change(program, position) for position in members):
            base, exponent = nodes[highest].args
            for position, steps in members.items():
                build = functools.partial(_power, steps, max(members.values()), even_from)
                if (constant := nodes[exponent].constant) is None:
                    replacements[position] = build, (base, exponent)
                else:  # whose node may come after this one
                    replacements[position] = functools.partial(build, highest=constant), (base,)
    return apply_replacements(program, replacements)


def _exponents_above(program: Program, exponent: Constant | int) -> Iterator[Constant | int]:
    """Yield a + 1, a + 2 and so on for an exponent a, which is a constant or a position.

    A position counts only if a was computed from it, so that no power gets an exponent with further rounding.
    """
    nodes = program.nodes
    for _ in range(_MAX_STEPS):
        if isinstance(exponent, int):
            op, args, _, _ = nodes[exponent]
            others = [arg for arg in args if nodes[arg].constant != _MINUS_ONE]
            if op is not Op.ADD or len(others) != 1:
                return
            yield (exponent := others[0])
        elif exponent.is_finite:
            lower, exponent = abs(float(exponent)), fold(add, exponent, _ONE)
            size = max(lower, abs(float(exponent)))
            if size > MAX_DEGREE if (2 * size).is_integer() else size >= EXPONENT_BOUND:
                yield exponent
            else:  # reassociation shares it
                return


def _power(steps: int, max_steps: int, even_from: float, x: Term, highest: Operand) -> Term:
    """x**(highest - steps), from the one call that serves up to `max_steps`.

    The call takes the lowest exponent that is not negative, or else the highest. So the other powers lie
    further from 1, and none is lost because the called one overflows or underflows.
    """
    exponents = [called := x.lift(highest)]
    for _ in range(max_steps):
        exponents.append(exponents[-1] - 1)
        called = exponents[-1].below(0).choose(called, exponents[-1])
    is_special = ~(x.lift(0).below(abs(x)) & abs(x).below(math.inf))
    # Fractional powers ignore the sign of a zero or an infinity.
    factor = (exponents[0].apply(Op.FLOOR).below(highest) & is_special).choose(abs(x), x)
    products = [x.apply(Op.POW, called)]  # each is right if its exponent is no lower than the called one
    for exponent in exponents[:0:-1]:
        products.insert(0, products[0] * exponent.below(0).choose(1, factor))
    # So large an exponent is even, and subtracting 1 is rounded.
    power = x.lift(even_from).below(highest).choose(abs(products[0]), products[0])
    for step in range(1, steps + 1):
        would_cancel = x.lift(0).below(exponents[step - 1]) & is_special  # as 0/0, or as inf/inf
        power = exponents[step].below(0).choose(would_cancel.choose(1, power) / factor, products[step])
    return power


def share_exponentials(program: Program, has_derivatives: bool) -> Program:
    """Compute from one call tanh and the square of sech, or sinh and cosh, or expm1 and exp."""
    if Op.COSH not in program.by_op and Op.EXPM1 not in program.by_op:
        return program
    nodes, uses, replacements = program.nodes, program.use_counts, Replacements()
    tanh, sinh, cosh, expm1, exp = (
        {nodes[at].args[0]: at for at in program.positions(op)}
        for op in (Op.TANH, Op.SINH, Op.COSH, Op.EXPM1, Op.EXP)
    )

    def replace(operand: int, builds: dict[int, Callable[[Term], Term]]) -> None:
        if all(_may_change(program, position) for position in builds):
            replacements.update({position: (build, [operand]) for position, build in builds.items()})

    # Where the user wrote both, a cheaper identity may apply. So `related` tries this one last.
    for x in cosh.keys() & sinh.keys() if has_derivatives else ():
        replace(x, {cosh[x]: lambda x: cosh_from_sinh(x.apply(Op.SINH))})
    # A negative operand would need a division too, and two calls are then as quick on a GPU.
    for x in exp.keys() & expm1.keys():
        if ranges_of(program)[x].low >= 0:
            replace(x, {exp[x]: lambda x: x.apply(Op.EXPM1) + 1})
    sech = {cosh[x]: x for x in cosh.keys() & tanh.keys() if uses[cosh[x]] == 1}
    for square in program.positions(Op.MUL) if sech else ():
        first, second = nodes[square].args
        if first == second and uses[first] == 2 and nodes[first].op is Op.DIV:
            one, divisor = nodes[first].args
            if nodes[one].constant == _ONE and divisor in sech:
                replace(x := sech[divisor], {tanh[x]: _tanh, square: _sech_squared})
    return apply_replacements(program, replacements)


def share_reciprocal_roots(program: Program) -> Program:
    """Compute 1/s as the square of 1/sqrt(s), where reassociation has left both, as in a force's gradient."""
    nodes, replacements = program.nodes, Replacements()
    radicands = {nodes[at].args[0] for at in program.positions(Op.RSQRT)}
    for position in program.positions(Op.DIV) if radicands else ():
        dividend, divisor = nodes[position].args
        is_reciprocal = nodes[dividend].op is Op.CONST and divisor in radicands
        if is_reciprocal and ranges_of(program)[divisor].low >= 0 and _may_change(program, position):
            replacements[position] = _over_radicand, (dividend, divisor)
    return apply_replacements(program, replacements)


def _over_radicand(constant: Term, radicand: Term) -> Term:
    root = radicand.apply(Op.RSQRT)
    return root * root if constant.is_constant(1) else root * root * constant


def _may_change(program: Program, position: int) -> bool:
    return position not in must_keep_rounding(program) and position not in inside_factors(program)


def cosh_from_sinh(sinh: Term) -> Term:
    return sinh.lift(_LARGE_SINH).below(abs(sinh)).choose(abs(sinh), (sinh * sinh + 1).apply(Op.SQRT))


def _logistic_tail(x: Term) -> tuple[Term, Term]:
    """expm1(2|x|) and 1/(1 + exp(2|x|)). The latter is 0 at infinity, even with an approximate division."""
    grown = (abs(x) * 2).apply(Op.EXPM1)
    return grown, x.lift(sys.float_info.max).below(grown).choose(0, 1 / (grown + 2))


def _tanh(x: Term) -> Term:
    grown, tail = _logistic_tail(x)
    size = grown.below(2).choose(grown * tail, 1 - 2 * tail)
    return x.below(0).choose(-size, size)


def _sech_squared(x: Term) -> Term:
    _, tail = _logistic_tail(x)
    return (tail * (4 - 4 * tail)).apply(Op.FENCE)

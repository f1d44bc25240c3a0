"""Quotients such as 1/x**3 and 1/(1 + exp(x)), whose divisor's square leaves the range long before they do.

Step by step, the derivative by the divisor would underflow, and then meet a huge or infinite factor. So the
quotient is linked to what its divisor is made of, by the relative change of each of the divisor's factors.
"""

import itertools
import math
from collections.abc import Callable, Collection

from ..ir import Op, Term
from .links import Link, times
from .slopes import slope_of

LinksOf = Callable[[int], list[Link]]  # by position, to the operands that vary

_STEEP = frozenset({Op.EXP, Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH, Op.GAMMA})
_ARITHMETIC = frozenset({Op.NEG, Op.ADD, Op.MUL, Op.POW})
_MOST_OPENED = 16


def links_past_divisor(quotient: Term, active: Collection[int], links_of: LinksOf) -> list[Link]:
    top, divisor = quotient.operands
    links = [Link(top.position, slope_of(quotient, 0))] if top.position in active else []
    for factor, exponent in _factors(divisor, active):
        scale = times(-quotient, exponent)
        if changes := _steep_changes(factor, links_of):
            is_infinite = ~abs(factor).below(math.inf)
            links += [Link(at, scale * is_infinite.choose(0, change / factor)) for at, change in changes]
        else:
            links.append(Link(factor.position, scale / factor))
    return links


def _factors(product: Term, active: Collection[int]) -> list[tuple[Term, Term]]:
    """Those that vary, each with its constant exponent."""
    pending, exponents = [(product, product.lift(1))], dict[int, Term]()
    for number, (term, exponent) in enumerate(pending):
        if term.position not in active:
            continue
        op = term.node.op if number < _MOST_OPENED and term.position not in term.builder.slopes else None
        if op in (Op.NEG, Op.MUL):
            pending += [(operand, exponent) for operand in term.operands]
        elif op is Op.POW and (constant := term.operands[1].constant) and not constant.negative:
            pending.append((term.operands[0], exponent * constant))
        else:
            exponents[term.position] = exponent + exponents.get(term.position, 0)
    return [(Term(product.builder, position), exponent) for position, exponent in exponents.items()]


def _steep_changes(factor: Term, links_of: LinksOf) -> list[tuple[int, Term]]:
    """Its derivatives by its parts, if it is a short formula with a varying exponential or gamma in it."""
    builder = factor.builder

    def is_arithmetic(position: int) -> bool:
        stated = builder.slopes.get(position)
        if stated:  # as a patched value states its own
            return builder[position].op is Op.SELECT and stated.operands == builder[position].args[2:]
        return builder[position].op in _ARITHMETIC

    def is_steep(position: int) -> bool:
        return builder[position].op in _STEEP and position not in builder.slopes

    found = [factor.position]
    for position in itertools.islice(found, _MOST_OPENED):
        found += [link.operand for link in links_of(position)] if is_arithmetic(position) else []
    if not any(map(is_steep, found)):
        return []

    pending, changes = [(factor.position, factor.lift(1))], list[tuple[int, Term]]()
    for number, (position, change) in enumerate(pending):
        is_opened = number < _MOST_OPENED and is_arithmetic(position)
        if is_opened or is_steep(position):
            inner = [(link.operand, times(change, link.slope)) for link in links_of(position)]
            (pending if is_opened else changes).extend(inner)
        else:
            changes.append((position, change))
    return changes

"""Quotients such as 1/x**3 and 1/(1 + exp(x)), whose divisor's square leaves the range long before they do.

Step by step, the derivative by the divisor would underflow, and then meet a huge or infinite factor. So the
quotient is linked to what its divisor is made of, by the relative change of each of the divisor's factors.
"""

import itertools
import math
from collections.abc import Callable, Collection

from alkajit.ir import Op, Term
from .partials import EdgePartial, times
from .rules.elementary import partial_derivative

EdgesOf = Callable[[int], list[EdgePartial]]  # by position, to the operands that vary

_STEEP = frozenset({Op.EXP, Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH, Op.GAMMA})
_ARITHMETIC = frozenset({Op.NEG, Op.ADD, Op.MUL, Op.POW})
_MOST_OPENED = 16


def edges_past_divisor(quotient: Term, active: Collection[int], edges_of: EdgesOf) -> list[EdgePartial]:
    top, divisor = quotient.operands
    edges = [EdgePartial(top.position, partial_derivative(quotient, 0))] if top.position in active else []
    for factor, exponent in _factors(divisor, active):
        scale = times(-quotient, exponent)
        if changes := _steep_changes(factor, edges_of):
            is_infinite = ~abs(factor).below(math.inf)
            edges += [EdgePartial(at, scale * is_infinite.choose(0, change)) for at, change in changes]
        elif logarithmic_edges(factor, edges_of):
            edges.append(EdgePartial(factor.position, scale, is_logarithmic=True))
        else:
            edges.append(EdgePartial(factor.position, scale / factor))
    return edges


def _factors(product: Term, active: Collection[int]) -> list[tuple[Term, Term]]:
    """Those that vary, each with its constant exponent."""
    pending, exponents = [(product, product.lift(1))], dict[int, Term]()
    for number, (term, exponent) in enumerate(pending):
        if term.position not in active:
            continue
        op = (
            term.node.op
            if number < _MOST_OPENED and term.position not in term.builder.custom_derivatives
            else None
        )
        if op in (Op.NEG, Op.MUL):
            pending += [(operand, exponent) for operand in term.operands]
        elif op is Op.POW and (constant := term.operands[1].constant) and not constant.negative:
            pending.append((term.operands[0], exponent * constant))
        else:
            exponents[term.position] = exponent + exponents.get(term.position, 0)
    return [(Term(product.builder, position), exponent) for position, exponent in exponents.items()]


def _steep_changes(factor: Term, edges_of: EdgesOf) -> list[tuple[int, Term]]:
    """Its relative derivatives by its parts, if it is a short formula with a varying exponential or gamma."""
    builder = factor.builder

    def is_arithmetic(position: int) -> bool:
        custom = builder.custom_derivatives.get(position)
        if custom:  # a patched value passes on the derivative of its third operand
            return builder[position].op is Op.SELECT and custom[0] == builder[position].args[2:]
        return builder[position].op in _ARITHMETIC

    def is_steep(position: int) -> bool:
        return builder[position].op in _STEEP and position not in builder.custom_derivatives

    found = [factor.position]
    for position in itertools.islice(found, _MOST_OPENED):
        found += [edge.operand for edge in edges_of(position)] if is_arithmetic(position) else []
    if not any(map(is_steep, found)):
        return []

    pending, changes = [(factor.position, factor.lift(1))], list[tuple[int, Term]]()
    for number, (position, change) in enumerate(pending):
        is_opened = number < _MOST_OPENED and is_arithmetic(position)
        if is_opened:
            pending += [(edge.operand, times(change, edge.partial)) for edge in edges_of(position)]
        elif not is_steep(position):
            changes.append((position, change / factor))
        elif (steep := Term(builder, position)).node.op is Op.GAMMA:  # whose slope overflows beside a pole
            (x,) = steep.operands
            changes.append((x.position, times(change, steep) / factor * x.apply(Op.DIGAMMA)))
        else:
            changes += [(edge.operand, times(change, edge.partial) / factor) for edge in edges_of(position)]
    return changes


def logarithmic_edges(factor: Term, edges_of: EdgesOf) -> list[EdgePartial]:
    """Those of its logarithm, if it is a short sum with a power or a product in it, or the root of one."""
    builder, has_product = factor.builder, False
    is_root = factor.node.op is Op.SQRT and factor.position not in builder.custom_derivatives
    total = factor.operands[0] if is_root else factor
    if total.node.op is not Op.ADD:
        return []
    pending, changes = [(total.position, factor.lift(1))], dict[int, Term]()

    def note(position: int, change: Term) -> None:
        changes[position] = changes[position] + change if position in changes else change

    for number, (position, change) in enumerate(pending):
        if number >= _MOST_OPENED:
            return []
        op = builder[position].op
        if op not in _ARITHMETIC or position in builder.custom_derivatives:
            note(position, change)
            continue
        inner = [(edge.operand, times(change, edge.partial)) for edge in edges_of(position)]
        if op is Op.POW or (op is Op.MUL and len(inner) == 2):
            has_product = True
            for pair in inner:
                note(*pair)
        else:
            pending += inner
    # Dividing twice by the root shares the quotient's reciprocal.
    return [
        EdgePartial(position, change * 0.5 / factor / factor if is_root else change / factor)
        for position, change in changes.items()
        if has_product
    ]

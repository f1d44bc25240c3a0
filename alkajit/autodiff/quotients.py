"""Differentiates quotients such as 1/(1 + exp(x)), whose divisor's square overflows long before they do.

With the plain chain rule, the derivative by the divisor would underflow, and then meet a huge or infinite
factor. So the quotient gets an edge to the logarithm of each factor of the divisor, and that gets edges to
the factor or straight to its subexpressions. A node is active if it depends on a variable of differentiation.
"""

import itertools
import math
from collections.abc import Callable, Collection

from alkajit.ir import Op, Term
from .partials import EdgePartial, times
from .rules.elementary import partial_derivative

EdgesOf = Callable[[int], list[EdgePartial]]  # gives a node's edges to its active operands

_STEEP = frozenset({Op.EXP, Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH, Op.GAMMA})
_ARITHMETIC = frozenset({Op.NEG, Op.ADD, Op.MUL, Op.POW})
_MAX_VISITED = 16


def edges_past_divisor(quotient: Term, active: Collection[int], edges_of: EdgesOf) -> list[EdgePartial]:
    """A quotient's partial derivatives by its numerator and by the logarithms of its divisor's factors."""
    (numerator, divisor), edges = quotient.operands, list[EdgePartial]()
    if numerator.position in active:
        # If both are huge, as in the derivative of a sigmoid, an adjoint over the divisor would underflow.
        if divisor.position in active and _through_steep(divisor, divisor, edges_of):
            edges = [EdgePartial(*pair) for pair in _through_steep(numerator, divisor, edges_of)]
        edges = edges or [EdgePartial(numerator.position, partial_derivative(quotient, 0))]
    return edges + [
        EdgePartial(factor.position, times(-quotient, exponent), is_logarithmic=True)
        for factor, exponent in _factors(divisor, active, edges_of)
    ]


def edges_past_base(power: Term, edges_of: EdgesOf) -> list[EdgePartial]:
    """The partial of a quotient like (1 + exp(x))**-0.7 by the logarithm of its base. [] for other nodes."""
    if not _is_negative_power(power):
        return []
    base, exponent = power.operands
    is_steep = _through_steep(base, base, edges_of)
    return [EdgePartial(base.position, power * exponent, is_logarithmic=True)] if is_steep else []


def logarithmic_edges(factor: Term, edges_of: EdgesOf, expands_sums: bool = True) -> list[EdgePartial]:
    """The partials of log(factor): by its subexpressions where that is safer, and otherwise by itself."""
    if partials := _through_steep(factor, factor, edges_of):
        is_infinite = ~abs(factor).below(math.inf)
        return [EdgePartial(at, is_infinite.choose(0, partial)) for at, partial in partials]
    return (expands_sums and _through_sum(factor, edges_of)) or [EdgePartial(factor.position, 1 / factor)]


def _is_negative_power(term: Term) -> bool:
    return term.node.op is Op.POW and bool((exponent := term.operands[1].constant) and exponent.negative)


def _plain_edges(term: Term, edges_of: EdgesOf) -> list[EdgePartial]:
    """An arithmetic node's partials by its operands themselves, and not by their logarithms."""
    if _is_negative_power(term):
        return [EdgePartial(term.node.args[0], partial_derivative(term, 0))]
    return edges_of(term.position)


def _factors(product: Term, active: Collection[int], edges_of: EdgesOf) -> list[tuple[Term, Term]]:
    """Split a product into (factor, constant exponent) pairs, omitting factors not in `active`."""
    pending, exponents = [(product, product.lift(1))], dict[int, Term]()
    for number, (term, exponent) in enumerate(pending):
        if term.position not in active:
            continue
        is_opaque = number >= _MAX_VISITED or term.position in term.builder.custom_derivatives
        op = None if is_opaque else term.node.op
        if op in (Op.NEG, Op.MUL):
            pending += [(operand, exponent) for operand in term.operands]
        elif op is Op.POW and (constant := term.operands[1].constant) and not constant.negative:
            pending.append((term.operands[0], exponent * constant))
        elif op is Op.SQRT and _through_steep(radicand := term.operands[0], radicand, edges_of):
            pending.append((radicand, exponent * 0.5))
        else:
            exponents[term.position] = exponent + exponents.get(term.position, 0)
    return [(Term(product.builder, position), exponent) for position, exponent in exponents.items()]


def _through_steep(top: Term, divisor: Term, edges_of: EdgesOf) -> list[tuple[int, Term]]:
    """The partials of `top` by its subexpressions, over `divisor`, or [] unless a `_STEEP` op is near it."""
    builder = top.builder

    def is_arithmetic(position: int) -> bool:
        custom = builder.custom_derivatives.get(position)
        if custom:  # a patched value passes on the derivative of its third operand
            return builder[position].op is Op.SELECT and custom[0] == builder[position].args[2:]
        return builder[position].op in _ARITHMETIC

    def is_steep(position: int) -> bool:
        return builder[position].op in _STEEP and position not in builder.custom_derivatives

    found = [top.position]
    for position in itertools.islice(found, _MAX_VISITED):
        if is_arithmetic(position):
            found += [edge.operand for edge in _plain_edges(Term(builder, position), edges_of)]
    if not any(map(is_steep, found)):
        return []

    pending, partials = [(top.position, top.lift(1))], list[tuple[int, Term]]()
    for number, (position, partial) in enumerate(pending):
        if number < _MAX_VISITED and is_arithmetic(position):
            edges = _plain_edges(Term(builder, position), edges_of)
            pending += [(edge.operand, times(partial, edge.partial)) for edge in edges]
        elif not is_steep(position):
            partials.append((position, partial / divisor))
        elif (steep := Term(builder, position)).node.op is Op.GAMMA:  # whose partial overflows beside a pole
            (x,) = steep.operands
            partials.append((x.position, times(partial, steep) / divisor * x.apply(Op.DIGAMMA)))
        else:
            partials += [
                (edge.operand, times(partial, edge.partial) / divisor) for edge in edges_of(position)
            ]
    return partials


def _through_sum(factor: Term, edges_of: EdgesOf) -> list[EdgePartial]:
    """The partials of log(factor), for a short sum containing a product or power, or its sqrt; else []."""
    builder, has_product = factor.builder, False
    is_root = factor.node.op is Op.SQRT and factor.position not in builder.custom_derivatives
    total = factor.operands[0] if is_root else factor
    if total.node.op is not Op.ADD:
        return []
    pending, partials = [(total.position, factor.lift(1))], dict[int, Term]()

    def add(position: int, partial: Term) -> None:
        partials[position] = partials[position] + partial if position in partials else partial

    for number, (position, partial) in enumerate(pending):
        if number >= _MAX_VISITED:
            return []
        op = builder[position].op
        if op not in _ARITHMETIC or position in builder.custom_derivatives:
            add(position, partial)
            continue
        edges = _plain_edges(Term(builder, position), edges_of)
        inner = [(edge.operand, times(partial, edge.partial)) for edge in edges]
        if op is Op.POW or (op is Op.MUL and len(inner) == 2):
            has_product = True
            for pair in inner:
                add(*pair)
        else:
            pending += inner
    # Dividing twice by the root shares the quotient's reciprocal.
    return [
        EdgePartial(position, partial * 0.5 / factor / factor if is_root else partial / factor)
        for position, partial in partials.items()
        if has_product
    ]

"""Replaces divisions by products with a few common reciprocals. A divisor used once stays a division."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container

from alkajit.ir import Op, Program
from alkajit.ir.analysis.reach import needed_by
from alkajit.ir.analysis.underflow import DECAYING_OPS, may_be_subnormal
from alkajit.optimize.precision.accumulators import product_loops
from .sum_of_products import ONE, Factors, Monomial, SumOfProducts, new_term

_MAX_ROOT_DEGREE = 3  # the root's rounding error grows with its power
_UNIT = Monomial(())


def true_divisions(program: Program) -> set[int]:
    """Find the divisions that must not become a product with a reciprocal.

    In a SymPy Product, 1 - k/x must be 0 at k = x, or the other factors multiply its rounding error. And a
    sum of exponentials, as in a softmax, can be so small that its reciprocal overflows.
    """
    nodes, divisions = program.nodes, program.positions(Op.DIV)
    if not divisions or (not program.counters and program.by_op.keys().isdisjoint(DECAYING_OPS)):
        return set()
    found = needed_by(program, product_loops(program)).intersection(divisions)
    tiny = may_be_subnormal(program)
    for position in divisions:
        dividend, divisor = nodes[position].args
        if divisor in tiny and nodes[dividend].op is not Op.CONST:
            found.add(position)
    return found


def cse_reciprocals(dag: SumOfProducts) -> None:
    """Replace every negative exponent, in place, by a power of a reciprocal."""
    quotients: dict[int, list[Factors]] = {}  # by sum, the denominator of each term
    for number, terms in dag.sums():
        for term in terms:
            for _, exponent in term.factors:
                if exponent < 0 and number not in quotients:
                    quotients[number] = list(map(_denominator, terms))
    if not quotients:
        return
    # Each level gets its own division, or an invariant reciprocal would be recomputed at every point.
    distinct = dict.fromkeys([full for found in quotients.values() for full in found if full])
    users = [base for full in distinct for base, _ in full]
    shared = {base for base, count in Counter(users).items() if count > 1} if dag.is_range_tight else ()
    denominators = {full: _by_level(dag, _with_roots(dag, full), shared) for full in distinct}
    inverted = _inverted(list(dict.fromkeys([piece for pieces in denominators.values() for piece in pieces])))

    def inverse(factors: Factors) -> Monomial:
        divisor = dag.item_of(new_term((factors, ONE, False)))
        if root := dag.node(divisor, Op.SQRT):
            return Monomial.of(dag.apply(Op.RSQRT, *root.args))
        return Monomial.of(dag.apply(Op.DIV, dag.constant(ONE), divisor))

    inverses = {}
    for full, pieces in denominators.items():
        result = _UNIT
        for piece in pieces:
            if len(
                rest := tuple([factor for factor in piece if factor[0] not in inverted])
            ) == 1 and dag.node(rest[0][0], Op.SQRT):
                inverted.add(rest[0][0])
            if rest and rest[0][0] not in inverted:
                result = result.times(inverse(rest))
            for base, exponent in piece:
                if base in inverted:
                    result = result.times(inverse(((base, 1),)).power(exponent))
        inverses[full] = result
    for number, found in quotients.items():
        parts = zip(dag.terms(number), found, strict=True)
        terms = tuple([_numerator(term).times(inverses[full]) if full else term for term, full in parts])
        dag.replace(number, terms, [base for term in terms for base, _ in term.factors])


def _numerator(term: Monomial) -> Monomial:
    return new_term(
        (tuple([factor for factor in term.factors if factor[1] > 0]), term.scale, term.is_negative)
    )


def _denominator(term: Monomial) -> Factors:
    return tuple([(base, -exponent) for base, exponent in term.factors if exponent < 0])


def _with_roots(dag: SumOfProducts, factors: Factors) -> Factors:
    """Rewrite x*sqrt(x) among the factors as sqrt(x)**3."""
    if len(factors) == 1:
        return factors
    exponents = dict(factors)
    for base, exponent in factors:
        root = dag.node(base, Op.SQRT)
        if root and root.args[0] in exponents and base in exponents:
            degree = exponent + 2 * exponents[root.args[0]]
            if degree <= _MAX_ROOT_DEGREE and exponents[base] == exponent:
                exponents[base] = degree
                del exponents[root.args[0]]
    return tuple(exponents.items())


def _by_level(dag: SumOfProducts, factors: Factors, shared: Container[int]) -> list[Factors]:
    """Split a denominator's factors by loop level, so that invariant reciprocals can be hoisted."""
    if len(factors) == 1:
        return [factors]
    varying = [base for base, _ in factors if dag.levels[base]]
    if dag.is_range_tight and len(varying) == 1 and varying[0] not in shared:
        return [factors]  # it needs its own division anyway
    pieces = defaultdict(list)
    for factor in factors:
        pieces[dag.levels[factor[0]]].append(factor)
    return list(map(tuple, pieces.values()))


def _inverted(denominators: list[Factors]) -> set[int]:
    """Choose the denominators' factors to invert one by one, so that the division count does not grow."""
    if len(denominators) == 1:
        return set()
    users = defaultdict(list)
    for index, factors in enumerate(denominators):
        for base, _ in factors:
            users[base].append(index)
    missing = [{base for base, _ in factors} for factors in denominators]
    inverted, pending = set(), list(range(len(denominators)))
    while pending:
        if len(bases := missing[pending.pop()]) == 1 and len(users[base := min(bases)]) > 1:
            inverted.add(base)
            for index in users[base]:
                missing[index].remove(base)
                pending.append(index)
    unsettled = [bases for bases in missing if len(bases) > 1]
    counts = Counter(base for bases in unsettled for base in bases)
    return inverted | counts.keys() if len(counts) < len(unsettled) else inverted

"""Chooses few reciprocals from which all denominators follow. One that is used once stays a division."""

from collections import Counter, defaultdict

from alkajit.ir import Op, Program
from alkajit.ir.analysis.reach import reached
from alkajit.optimize.precision.accumulators import product_loops
from .forms import Factors, Forms, Monomial

_LARGEST_ROOT_DEGREE = 3  # the root's rounding error grows with its power
_TAILS = (Op.EXP, Op.EXP2, Op.ERFC)


def true_divisions(program: Program) -> set[int]:
    """The positions of those that must not become a product with a reciprocal.

    In a Product, 1 - k/x must be 0 at x, or the other factors multiply its rounding error. And a sum of
    exponentials, as in a softmax, can be so small that its reciprocal overflows.
    """
    nodes, tails = program.nodes, set[int]()
    factors = reached(product_loops(program), lambda position: nodes[position].args)
    for position, (op, args, *_) in enumerate(nodes):
        operands = args[:1] if op is Op.DIV else args if op in (Op.NEG, Op.MUL) else ()
        if op in _TAILS or not tails.isdisjoint(operands) or (op is Op.ADD and tails.issuperset(args)):
            tails.add(position)
    return {
        position
        for position, (op, args, *_) in enumerate(nodes)
        if op is Op.DIV and (position in factors or (args[1] in tails and nodes[args[0]].op is not Op.CONST))
    }


def share_reciprocals(forms: Forms) -> None:
    """Afterwards no exponent is negative."""
    sums = [(number, terms) for number, terms in forms.sums() if any(map(_denominator, terms))]
    # Each level divides by itself, or a reciprocal would be worked out again for every point.
    wholes = dict.fromkeys(_denominator(term) for _, terms in sums for term in terms)
    holders = Counter(base for whole in wholes for base, _ in whole)
    denominators = {whole: _by_level(forms, _with_roots(forms, whole), holders) for whole in wholes}
    inverted = _inverted(list(dict.fromkeys(part for parts in denominators.values() for part in parts)))

    def inverse(factors: Factors) -> Monomial:
        divisor = forms.value(Monomial(factors))
        if root := forms.node(divisor, Op.SQRT):
            return Monomial.of(forms.apply(Op.RSQRT, *root.args))
        return Monomial.of(forms.apply(Op.DIV, forms.constant(1), divisor))

    inverses = {}
    for whole, parts in denominators.items():
        result = Monomial(())
        for part in parts:
            if len(rest := tuple(factor for factor in part if factor[0] not in inverted)) == 1:
                inverted.update(base for base, _ in rest if forms.node(base, Op.SQRT))
            if rest and rest[0][0] not in inverted:
                result = result.times(inverse(rest))
            for base, exponent in part:
                if base in inverted:
                    result = result.times(inverse(((base, 1),)).power(exponent))
        inverses[whole] = result
    for number, terms in sums:
        forms.items[number] = tuple(
            term._replace(factors=tuple(f for f in term.factors if f[1] > 0)).times(
                inverses[_denominator(term)]
            )
            for term in terms
        )


def _denominator(term: Monomial) -> Factors:
    return tuple([(base, -exponent) for base, exponent in term.factors if exponent < 0])


def _with_roots(forms: Forms, factors: Factors) -> Factors:
    """x*sqrt(x) as a power of the root."""
    exponents = dict(factors)
    for base, exponent in factors:
        root = forms.node(base, Op.SQRT)
        if root and root.args[0] in exponents and base in exponents:
            degree = exponent + 2 * exponents[root.args[0]]
            if degree <= _LARGEST_ROOT_DEGREE and exponents[base] == exponent:
                exponents[base] = degree
                del exponents[root.args[0]]
    return tuple(exponents.items())


def _by_level(forms: Forms, factors: Factors, holders: Counter[int]) -> list[Factors]:
    """Where the range is tight, a divisor that needs a division of its own stays whole."""
    varying = [base for base, _ in factors if forms.levels[base]]
    if forms.is_tight and len(varying) == 1 == holders[varying[0]]:
        return [factors]
    parts = defaultdict(list)
    for factor in factors:
        parts[forms.levels[factor[0]]].append(factor)
    return list(map(tuple, parts.values()))


def _inverted(denominators: list[Factors]) -> set[int]:
    """The bases that get reciprocals of their own, so that the divisions never grow in number."""
    holders = defaultdict(list)
    for index, factors in enumerate(denominators):
        for base, _ in factors:
            holders[base].append(index)
    missing = [{base for base, _ in factors} for factors in denominators]
    inverted, pending = set(), list(range(len(denominators)))
    while pending:
        if len(bases := missing[pending.pop()]) == 1 and len(holders[base := min(bases)]) > 1:
            inverted.add(base)
            for index in holders[base]:
                missing[index].remove(base)
                pending.append(index)
    unsettled = [bases for bases in missing if len(bases) > 1]
    counts = Counter(base for bases in unsettled for base in bases)
    return inverted | counts.keys() if len(counts) < len(unsettled) else inverted

"""Replaces divisions by products with a few common reciprocals. A divisor used once stays a division."""

from collections import Counter, defaultdict

from alkajit.ir import Op, Program
from alkajit.ir.analysis.reach import reached
from alkajit.optimize.precision.accumulators import product_loops
from .sum_of_products import Factors, Monomial, SumOfProducts

_MAX_ROOT_DEGREE = 3  # the root's rounding error grows with its power
_DECAYING_OPS = (Op.EXP, Op.EXP2, Op.ERFC)


def true_divisions(program: Program) -> set[int]:
    """Find the divisions that must not become a product with a reciprocal.

    In a SymPy Product, 1 - k/x must be 0 at k = x, or the other factors multiply its rounding error. And a
    sum of exponentials, as in a softmax, can be so small that its reciprocal overflows.
    """
    nodes, tiny, found = program.nodes, set[int](), set[int]()
    factors = reached(product_loops(program), lambda position: nodes[position].args)
    for position, (op, args, *_) in enumerate(nodes):
        operands = args[:1] if op is Op.DIV else args if op in (Op.NEG, Op.MUL) else ()
        if op in _DECAYING_OPS or not tiny.isdisjoint(operands) or (op is Op.ADD and tiny.issuperset(args)):
            tiny.add(position)
        if op is Op.DIV and (position in factors or (args[1] in tiny and nodes[args[0]].op is not Op.CONST)):
            found.add(position)
    return found


def cse_reciprocals(dag: SumOfProducts) -> None:
    """Replace every negative exponent, in place, by a power of a reciprocal."""
    sums = [(number, terms) for number, terms in dag.sums() if any(map(_denominator, terms))]
    # Each level gets its own division, or an invariant reciprocal would be recomputed at every point.
    distinct = dict.fromkeys(_denominator(term) for _, terms in sums for term in terms)
    users = Counter(base for full in distinct for base, _ in full)
    denominators = {full: _by_level(dag, _with_roots(dag, full), users) for full in distinct}
    inverted = _inverted(list(dict.fromkeys(piece for pieces in denominators.values() for piece in pieces)))

    def inverse(factors: Factors) -> Monomial:
        divisor = dag.item_of(Monomial(factors))
        if root := dag.node(divisor, Op.SQRT):
            return Monomial.of(dag.apply(Op.RSQRT, *root.args))
        return Monomial.of(dag.apply(Op.DIV, dag.constant(1), divisor))

    inverses = {}
    for full, pieces in denominators.items():
        result = Monomial(())
        for piece in pieces:
            if len(rest := tuple(factor for factor in piece if factor[0] not in inverted)) == 1:
                inverted.update(base for base, _ in rest if dag.node(base, Op.SQRT))
            if rest and rest[0][0] not in inverted:
                result = result.times(inverse(rest))
            for base, exponent in piece:
                if base in inverted:
                    result = result.times(inverse(((base, 1),)).power(exponent))
        inverses[full] = result
    for number, terms in sums:
        dag.items[number] = tuple(_numerator(term).times(inverses[_denominator(term)]) for term in terms)


def _numerator(term: Monomial) -> Monomial:
    return term._replace(factors=tuple(factor for factor in term.factors if factor[1] > 0))


def _denominator(term: Monomial) -> Factors:
    return tuple([(base, -exponent) for base, exponent in term.factors if exponent < 0])


def _with_roots(dag: SumOfProducts, factors: Factors) -> Factors:
    """Rewrite x*sqrt(x) among the factors as sqrt(x)**3."""
    exponents = dict(factors)
    for base, exponent in factors:
        root = dag.node(base, Op.SQRT)
        if root and root.args[0] in exponents and base in exponents:
            degree = exponent + 2 * exponents[root.args[0]]
            if degree <= _MAX_ROOT_DEGREE and exponents[base] == exponent:
                exponents[base] = degree
                del exponents[root.args[0]]
    return tuple(exponents.items())


def _by_level(dag: SumOfProducts, factors: Factors, users: Counter[int]) -> list[Factors]:
    """Split a denominator's factors by loop level, so that invariant reciprocals can be hoisted."""
    varying = [base for base, _ in factors if dag.levels[base]]
    if dag.is_range_tight and len(varying) == 1 == users[varying[0]]:
        return [factors]  # it needs its own division anyway
    pieces = defaultdict(list)
    for factor in factors:
        pieces[dag.levels[factor[0]]].append(factor)
    return list(map(tuple, pieces.values()))


def _inverted(denominators: list[Factors]) -> set[int]:
    """Choose the denominators' factors to invert one by one, so that the division count does not grow."""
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

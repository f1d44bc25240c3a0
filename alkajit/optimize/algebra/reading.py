"""Converts a program's arithmetic to sums of products, wherever it may be reassociated."""

import functools
import operator
from collections.abc import Collection, Container

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import MAX_TERMS_WITH_PAIR
from alkajit.ir.constants import FLOAT64_BITS, MAX_DEGREE, fold
from alkajit.ir.program import AddFlag, new_node
from .sum_of_products import ONE, Monomial, SumOfProducts, new_term

_MAX_FLATTENED_FACTORS = 8  # a longer product with other uses is not flattened
_MAX_MERGED_TERMS = 32  # of a sum that joins another. Copying longer ones again and again would be quadratic.
_CONST, _NEG, _ADD, _MUL, _DIV, _POW = Op.CONST, Op.NEG, Op.ADD, Op.MUL, Op.DIV, Op.POW
_REAL, _FUSIBLE = Kind.REAL, AddFlag.FUSIBLE


class Reader:
    """Converts a program to a `SumOfProducts`. The nodes at the `no_reassoc` positions stay opaque."""

    def __init__(
        self, dag: SumOfProducts, program: Program, no_reassoc: Collection[int], uniform: Container[int]
    ) -> None:
        self._dag = dag
        self._nodes = program.nodes
        self._uses = program.use_counts
        self._open: dict[int, list[Monomial]] = {}  # the sums that more terms may join
        self._fusible: set[int] = set()  # the open sums that begin with part of a complex product
        self._terms: list[Monomial | None] = []  # by position. None for an open sum.
        self._rescalings = _rescalings(program)
        self._read(program, no_reassoc, _levels(program, uniform))
        dag.no_reassoc = set(map(self.item, no_reassoc))
        dag.outputs = list(map(self.item, program.outputs))

    def item(self, position: int) -> int:
        return self._dag.item_of(self._terms[position] or self._close(position))

    def _read(self, program: Program, no_reassoc: Container[int], levels: dict[int, int]) -> None:
        dag, terms, powers = self._dag, self._terms, _highest_powers(program)
        for position, node in enumerate(program.nodes):
            op, args, term = node.op, node.args, None
            if op is _CONST and node.kind is _REAL and isinstance(node.value, Constant):
                term = dag.constant_term(node.value)
            elif position in no_reassoc and op is not _NEG:  # a sign is exact, and may show a difference
                pass
            elif op is _MUL:
                term = self._product(args[0], args[1])
            elif op is _ADD:
                self._add(position, node)
            elif op is _NEG and self._is_complex_product(args[0]):
                self._open[position] = [part.negated for part in self._open.pop(args[0])]
                self._fusible.add(position)
            elif op is _NEG:
                term = (terms[args[0]] or self._close(args[0])).negated
            elif op is _DIV:
                term = dag.product(self._chain(args[0]), self._chain(args[1]).power(-1))
            elif op is _POW and (exponent := program.nodes[args[1]].constant):
                term = self._power(args[0], float(exponent))
            if term is None and position not in self._open:
                item = new_node((op, tuple(map(self.item, args)), node.value, node.kind)) if args else node
                term = Monomial.of(dag.add_node(item, levels.get(position)))
            terms.append(term)
            if position in powers:
                base = term or self._close(position)
                if base.n_operands == 1 == len(base.factors):
                    dag.limit_range(base.factors[0][0], 1 / powers[position])

    def _add(self, position: int, node: Node) -> None:
        """Join the longer of the operands' open sums, or open one. The other operand was in parentheses."""
        (first, second), uses, terms = node.args, self._uses, self._terms
        joined = self._open.get(first) if uses[first] == 1 else None
        other = self._open.get(second) if uses[second] == 1 else None
        if other and (not joined or len(other) > len(joined)):
            first, second, joined = second, first, other
        if first in self._fusible if joined else node.value is _FUSIBLE:
            self._fusible.add(position)
        joined = self._open.pop(first) if joined else [terms[first] or self._close(first)]
        if first != second and self._is_complex_product(second):
            joined += self._open.pop(second)
        else:
            joined.append(terms[second] or self._close(second))
        self._open[position] = joined

    def _is_complex_product(self, position: int) -> bool:
        """Whether a node is a part of a complex product, whose terms may join the one sum that uses it."""
        if (
            position not in self._fusible
            or self._uses[position] > 1
            or not (terms := self._open.get(position))
        ):
            return False
        return len(terms) <= _MAX_MERGED_TERMS and not any(term.is_exact for term in terms)

    def _close(self, position: int) -> Monomial:
        """Build an open sum, which no more terms will join."""
        term = self._terms[position] = self._in_order(self._open.pop(position), position in self._fusible)
        return term

    def _in_order(self, terms: list[Monomial], is_fusible: bool) -> Monomial:
        """Build a sum, nested so that terms that need no rounding keep their order, as x - y + z requires.

        Such terms can cancel without error. A lone product keeps its place too. Several products come last.
        """
        total = self._dag.sum_of
        if (
            terms[0].is_negative != terms[1].is_negative
            and not is_fusible
            and (len(terms) <= MAX_TERMS_WITH_PAIR or all(term.is_exact for term in terms[2:]))
            and (pair := self._cancelling_pair(terms[0], terms[1]))
        ):
            terms = [pair, *terms[2:]]
        if len(terms) <= 2:
            return total(terms)
        exact, products = list[Monomial](), list[Monomial]()
        for term in terms:
            (exact if term.is_exact else products).append(term)
        if len(products) > 1:
            terms = exact + products  # products round in any order
        group = terms[:1]
        for term in terms[1:]:
            if term.is_exact:
                group = [total([total(group), term])]
            else:
                group.append(term)
        return total(group)

    def _is_rounded(self, term: Monomial) -> bool:
        """Whether computing the term takes an inexact product, even one wrapped as a single factor."""
        return not term.is_exact or not all(self._dag.term_of(base).is_exact for base, _ in term.factors)

    def _can_factor(self, left: Monomial, right: Monomial) -> bool:
        """Whether two terms' common factors can all be pulled out, without risk of overflow in the rest."""
        if not self._dag.is_range_tight:
            return True
        common = set(left.factors) & set(right.factors)
        first, second = (Monomial(tuple(set(term.factors) - common)) for term in (left, right))
        if 1 < len(first.factors) < len(left.factors):
            return False
        return set(self._flattened(first).factors).isdisjoint(self._flattened(second).factors)

    def _flattened(self, term: Monomial) -> Monomial:
        """Merge into the term the factors of its nested products, which were nested to avoid overflow."""
        dag = self._dag
        while dag.is_range_tight and any(dag.lengths[base] == 1 for base, _ in term.factors):
            nested = [dag.term_of(base).power(n) for base, n in term.factors]
            flat = functools.reduce(Monomial.times, nested, term._replace(factors=()))
            if flat == term or not all(n for _, n in flat.factors):
                break
            term = flat
        return term

    def _cancelling_pair(self, left: Monomial, right: Monomial) -> Monomial | None:
        """Add terms of opposite signs so that equal sizes cancel exactly. Return None if that is no risk."""
        dag = self._dag
        first, second = self._flattened(left), self._flattened(right)
        if _degrees(first) == _degrees(second) and self._is_rounded(left):
            if _degrees(left) == _degrees(right) and self._can_factor(left, right):
                return self._difference(left, right)
            return dag.sum_of([self._as_written(first), self._as_written(_aligned(second, first))])
        constant, other = (right, left) if left.factors else (left, right)
        if constant.factors or other.is_exact:
            return None
        common = Monomial((), other.scale)
        ratio = constant._replace(scale=fold(operator.truediv, constant.scale, other.scale))
        rest = other._replace(scale=ONE)
        # A true division makes x/y - 1 exactly 0. A sum is rounded anyway, so it may use a reciprocal.
        if _degrees(rest)[1] and all(isinstance(dag.items[base], Node) for base, _ in rest.factors):
            if ratio.scale == ONE:
                return common.times(dag.sum_of([self._as_written(rest), ratio]))
            if constant.scale == ONE:
                return dag.sum_of([self._as_written(other), constant])
        if rest.is_exact and ratio.scale.is_integer and other.scale.bits > FLOAT64_BITS:
            return common.times(dag.sum_of([rest, ratio]))  # as in (t - 1700000000)/3600
        return None

    def _difference(self, left: Monomial, right: Monomial) -> Monomial:
        """Factor a difference of products, and round both sides in the same steps, so equal ones cancel."""
        dag = self._dag
        shared = tuple([factor for factor in left.factors if factor in right.factors])
        common = Monomial(shared, left.scale if left.scale == right.scale else ONE)
        sides = [
            Monomial(
                tuple([f for f in factors if f not in shared]), scale if common.scale == ONE else ONE, sign
            )
            for factors, scale, sign in (left, right)
        ]
        if all(map(self._is_rounded, sides)):
            sides = [self._as_written(self._flattened(side)) for side in sides]
        return dag.product(common, dag.sum_of(sides))

    def _as_written(self, term: Monomial) -> Monomial:
        """Build the product in its given order, behind a FENCE so that no pass reassociates or fuses it."""
        dag = self._dag
        numerators = [dag.constant(term.scale)] if term.scale != ONE else []
        numerators += [dag.item_of(Monomial.of(base, n)) for base, n in term.factors if n > 0]
        denominators = [dag.item_of(Monomial.of(base, -n)) for base, n in term.factors if n < 0]
        multiply = functools.partial(dag.apply, Op.MUL)
        value = functools.reduce(multiply, numerators or [dag.constant(ONE)])
        value = dag.apply(Op.DIV, value, functools.reduce(multiply, denominators)) if denominators else value
        fence = dag.apply(Op.FENCE, value)
        if dag.is_range_tight:
            dag.limit_range(fence, dag.range_span([term]))
        return new_term((((fence, 1),), ONE, term.is_negative))

    def _chain(self, position: int) -> Monomial:
        """Return a node as a monomial to multiply on. A quotient or long shared product is one factor."""
        term = self._terms[position] or self._close(position)
        factors = term.factors
        if len(factors) > 1 or term.scale != ONE:
            for _, exponent in factors:
                if exponent < 0:  # a quotient may be what keeps the product in range
                    return self._dag.as_factor(term)
            if len(factors) > _MAX_FLATTENED_FACTORS and self._uses[position] > 1:
                return self._dag.as_factor(term)
        return term

    def _product(self, first: int, second: int) -> Monomial | None:
        if first == second:
            return self._power(first, 2.0)
        dag, terms = self._dag, self._terms
        chain, factor = terms[first] or self._close(first), terms[second] or self._close(second)
        longer, shorter = (
            len(chain.factors) + (chain.scale != ONE),
            len(factor.factors) + (factor.scale != ONE),
        )
        if longer < shorter:
            first, second, chain, factor, longer, shorter = second, first, factor, chain, shorter, longer
        if longer > 1:
            chain = self._chain(first)
        if first in self._rescalings or second in self._rescalings:
            return dag.as_factor(dag.as_factor(chain).times(dag.as_factor(factor)))
        # A factor that is itself a product was in parentheses.
        return dag.product(chain, dag.as_factor(factor) if shorter > 1 else factor)

    def _power(self, position: int, exponent: float) -> Monomial | None:
        halves = 2 * exponent
        if not halves.is_integer() or not 2 < halves <= 2 * MAX_DEGREE:
            return None
        dag, base = self._dag, self._terms[position] or self._close(position)
        degree, has_root = divmod(int(halves), 2)
        if has_root:
            item = dag.item_of(base)
            return Monomial.of(item, degree).times(Monomial.of(dag.apply(Op.SQRT, item)))
        return dag.as_factor(base).power(degree)


def _degrees(term: Monomial) -> tuple[int, int]:
    """Return the degree of the term's numerator, and minus the degree of its denominator."""
    numerator, denominator = int(term.scale.mantissa != 1), 0
    for _, exponent in term.factors:
        if exponent > 0:
            numerator += exponent
        else:
            denominator += exponent
    return numerator, denominator


def _aligned(term: Monomial, model: Monomial) -> Monomial:
    """Reorder the term's factors so that those shared with `model` have the same index as in `model`."""
    own = [factor for factor in term.factors if factor not in model.factors]
    if len(term.factors) != len(model.factors):
        return term
    return term._replace(factors=tuple([f if f in term.factors else own.pop(0) for f in model.factors]))


def _levels(program: Program, uniform: Container[int]) -> dict[int, int]:
    """The levels of the nodes that do not simply have those of their operands, by position."""
    if program.counters:
        return dict(enumerate(dependences(program, lambda number: int(number not in uniform), 1)))
    return {at: int(program.nodes[at].value not in uniform) for at in program.positions(Op.INPUT)}


def _highest_powers(program: Program) -> dict[int, float]:
    """Map the position of each base of a constant power to its largest absolute exponent."""
    found: dict[int, float] = {}  # if x**n is finite, x spans only 1/n of the exponent range
    nodes = program.nodes
    for position in program.positions(_MUL):
        if (args := nodes[position].args)[0] == args[1]:
            found[args[0]] = 2
    for position in program.positions(_POW):
        base, exponent = nodes[position].args
        if constant := nodes[exponent].constant:
            found[base] = max(found.get(base, 1), abs(float(constant)))
    return found


def _rescalings(program: Program) -> set[int]:
    """Find the scale factors that complex arithmetic chooses to avoid overflow or underflow."""
    nodes, tests = program.nodes, set(program.positions(Op.BELOW))
    selects = ((at, nodes[at].args) for at in program.positions(Op.SELECT) if tests)
    factors = ((at, nodes[factor].constant) for at, (test, factor, _) in selects if test in tests)
    found = {at for at, factor in factors if factor and factor.mantissa}
    return found.union(program.positions(Op.UNIT_SCALE))

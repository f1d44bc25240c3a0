"""The form on which reassociation works: a DAG of n-ary sums of monomials, and of opaque IR nodes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from alkajit.ir import Constant, Kind, Node, Op
from alkajit.ir.constants import MAX_DEGREE, fold
from alkajit.ir.program import new_node
from alkajit.optimize.rewriting import post_order

ONE = Constant.of(1)
_MAX_FACTORS = 24
_MAX_INVERSE_DEGREE = 5  # a reciprocal's rounding error grows with its power
_MERGED_DEGREES = frozenset(range(-_MAX_INVERSE_DEGREE, MAX_DEGREE + 1)) - {0}
_NARROW_RANGE_OPS = frozenset({Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.ATAN, Op.ATAN2, Op.LOG})
# Ordinary operands can take these to the ends of float64's range.
STEEP_OPS = frozenset(
    {
        Op.EXP,
        Op.EXP2,
        Op.EXPM1,
        Op.SINH,
        Op.COSH,
        Op.ERFC,
        Op.POW,
        Op.RESULT,
        *(op for op in Op if op.spec.expansion),
    }
)
_NOT_ONE_ITEM = -1
_CONST, _REAL = Op.CONST, Kind.REAL

# (item, integer exponent) pairs. They keep their source order, which is known to stay in range, until a pass
# gains from another.
Factors = tuple[tuple[int, int], ...]


class Monomial(NamedTuple):
    """A signed product of a constant `scale` and integer powers of a `SumOfProducts`' subexpressions.

    The scale is finite and positive. Any other constant is a factor, so that 0 * NaN is still NaN.
    """

    factors: Factors
    scale: Constant = ONE
    is_negative: bool = False

    @staticmethod
    def of(item: int, exponent: int = 1) -> "Monomial":
        return new_term((((item, exponent),), ONE, False))

    @property
    def negated(self) -> "Monomial":
        return new_term((self.factors, self.scale, not self.is_negative))

    @property
    def unsigned(self) -> "Monomial":
        return new_term((self.factors, self.scale, False)) if self.is_negative else self

    @property
    def coefficient(self) -> Constant:
        return Constant(1, *self.scale[1:]) if self.is_negative else self.scale

    @property
    def n_operands(self) -> int:
        return len(self.factors) + (self.scale != ONE)

    @property
    def is_exact(self) -> bool:
        """Whether the term needs no rounding of its own: a constant, or one factor times a power of 2."""
        factors = self.factors
        return not factors or len(factors) == 1 == factors[0][1] == self.scale.mantissa

    def times(self, other: "Monomial") -> "Monomial":
        """Multiply, unchecked. A factor that cancels gets exponent 0, which is invalid: see `product`."""
        factors, left, right = self.factors + other.factors, self.scale, other.scale
        if len(factors) > 1 and len(dict(factors)) < len(factors):
            exponents = dict(self.factors)
            for base, exponent in other.factors:
                exponents[base] = exponents.get(base, 0) + exponent
            factors = tuple(exponents.items())
        scale = left if right == ONE else right if left == ONE else fold(operator.mul, left, right)
        return new_term((factors, scale, self.is_negative != other.is_negative))

    def power(self, degree: int) -> "Monomial":
        if degree == 1:
            return self
        scale = ONE if self.scale == ONE else fold(operator.pow, self.scale, Constant.of(degree))
        factors = tuple([(base, exponent * degree) for base, exponent in self.factors])
        return new_term((factors, scale, self.is_negative and degree % 2 == 1))


# Makes a monomial of a tuple of all three fields, twice as fast as `Monomial` does.
new_term: Callable[[tuple[Factors, Constant, bool]], Monomial] = functools.partial(tuple.__new__, Monomial)

Sum = tuple[Monomial, ...]  # a product is a sum of one term
Item = Node | Sum  # the arguments of a node are item numbers
# Takes the new DAG, an old item's number, and that item on new operands. Returning None keeps the item.
ItemRule = Callable[["SumOfProducts", int, Item], Monomial | None]


class SumOfProducts:
    """A hash-consed DAG of numbered subexpressions (`items`), each an IR node or a sum of monomials.

    Coefficients within 2**±`max_exponent` may be reassociated freely. If `is_range_tight`, values may fill
    the whole floating-point range, so no product is formed that could overflow or underflow. With
    `has_steep_factors` that holds only for the results of calls and loops, and what is computed from them.
    """

    def __init__(self, max_exponent: int, is_range_tight: bool, has_steep_factors: bool = False) -> None:
        self.items: list[Item] = []
        self.operands: list[Sequence[int]] = []  # by item: a node's arguments, or the bases of a sum's terms
        self.lengths: list[int] = []  # by item: the number of a sum's terms, or 0 for a node
        self.levels: list[int] = []  # higher for what varies more often: per call, per point, per iteration
        self.range_spans: list[float] = []  # by item: the fraction of the exponent range that it may span
        self.outputs: list[int] = []
        self.no_reassoc: set[int] = set()  # the nodes that must keep their rounding
        self._max_exponent = max_exponent
        self.is_range_tight = is_range_tight
        self._tracks_ranges = is_range_tight or has_steep_factors
        # By a node's or a product's fields. A longer sum is signed so that its first term is positive.
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._reachable: list[int] | None = None

    def empty(self) -> "SumOfProducts":
        """A DAG with the same limits on ranges, and no items."""
        return SumOfProducts(self._max_exponent, self.is_range_tight, self._tracks_ranges)

    def copy(self) -> "SumOfProducts":
        other = self.empty()
        other.items, other.operands, other.lengths = self.items[:], self.operands[:], self.lengths[:]
        other.levels, other.range_spans = self.levels[:], self.range_spans[:]
        other.outputs, other.no_reassoc = self.outputs, self.no_reassoc
        other._numbers, other._reachable = self._numbers.copy(), self._reachable
        return other

    def add_node(self, node: Node, level: int | None = None) -> int:
        """Intern a node: return its number, appending it only if no equal one exists."""
        number = self._numbers.setdefault(node, len(self.items))
        if number == len(self.items):
            if level is None:
                level = 0
                for arg in node.args:
                    level |= self.levels[arg]
            self.items.append(node)
            self.operands.append(node.args)
            self.lengths.append(0)
            self.levels.append(level)
            self.range_spans.append(self._tracks_ranges and self._may_fill_range(node))
        return number

    def add_product(self, term: Monomial) -> int:
        """Intern a product, even if it is only a copy of another item."""
        number = self._numbers.setdefault(term, len(self.items))
        return self.append((term,)) if number == len(self.items) else number

    def append(self, terms: Sum) -> int:
        """Append a sum without interning it, and return its number."""
        levels, bases, level = self.levels, [], 0
        for term in terms:
            for base, _ in term.factors:
                bases.append(base)
                level |= levels[base]
        self.items.append(terms)
        self.operands.append(bases)
        self.lengths.append(len(terms))
        levels.append(level)
        self.range_spans.append(self.range_span(terms) if self._tracks_ranges else 0)
        return len(levels) - 1

    def replace(self, number: int, terms: Sum, bases: Sequence[int]) -> None:
        """Put an equal sum, whose terms have these bases, in the place of one."""
        if bases != self.operands[number]:
            self._reachable = None
        self.items[number], self.operands[number], self.lengths[number] = terms, bases, len(terms)

    def apply(self, op: Op, *args: int) -> int:
        return self.add_node(new_node((op, args, None, op.spec.result)))

    def constant_at(self, number: int) -> Constant | None:
        item = self.items[number]
        return item.constant if isinstance(item, Node) else None

    def constant(self, value: Constant) -> int:
        return self.add_node(new_node((_CONST, (), value, _REAL)), 0)

    def constant_term(self, value: Constant) -> Monomial:
        if not value.mantissa:
            return Monomial.of(self.constant(value))
        return new_term(((), Constant(0, *value[1:]), True) if value.negative else ((), value, False))

    def item_of(self, term: Monomial) -> int:
        """Intern a monomial as a subexpression, and return its number."""
        factors = term.factors
        if len(factors) == 1 == factors[0][1] and term.scale == ONE and not term.is_negative:
            return factors[0][0]
        return self.add_product(term) if factors else self.constant(term.coefficient)

    def term_of(self, number: int) -> Monomial:
        """Return subexpression `number` as a monomial, undoing `item_of` and `as_factor`."""
        is_negative = False
        while self.lengths[number] == 1:
            (term,) = self.terms(number)
            if not term.n_operands == 1 == term.factors[0][1]:
                return term.negated if is_negative else term
            number, is_negative = term.factors[0][0], is_negative != term.is_negative
        return new_term((((number, 1),), ONE, is_negative))

    def as_factor(self, term: Monomial) -> Monomial:
        """Wrap a product as one signed factor, so that its own factors stay together. A constant stays."""
        factors = term.factors
        if not factors or (len(factors) == 1 == factors[0][1] and term.scale == ONE):
            return term
        return new_term((((self.add_product(term.unsigned), 1),), ONE, term.is_negative))

    def sum_of(self, terms: Sequence[Monomial]) -> Monomial:
        """Return the sum of the terms as one factor. A sum and its negation share one subexpression."""
        if len(terms) == 1:
            return terms[0]
        item = tuple(sorted(terms))
        is_negative = item[0].is_negative
        key = tuple([(t.factors, t.scale, not t.is_negative) for t in item]) if is_negative else item
        number = self._numbers.setdefault(key, len(self.items))
        if number == len(self.items):
            return new_term((((self.append(item), 1),), ONE, False))
        return new_term((((number, 1),), ONE, self.terms(number)[0].is_negative != is_negative))

    def product(self, left: Monomial, right: Monomial) -> Monomial:
        """Multiply two terms, merging their factors unless that could leave the range or lose accuracy."""
        if left.scale != ONE or right.scale != ONE:
            # An extreme coefficient may be what keeps a product in range, as G does in G*m1*m2.
            extremes = self._is_extreme(left.scale) + self._is_extreme(right.scale)
            if extremes == 2 or (extremes and left.factors and right.factors):
                return self.as_factor(left).times(self.as_factor(right))
        term = left.times(right)
        if self._tracks_ranges and not self._stays_in_range(term):
            left, right = self.as_factor(left), right if right.n_operands == 1 else self.as_factor(right)
            term = left.times(right)
        for _, exponent in term.factors:
            if exponent not in _MERGED_DEGREES:
                return self.unmerged_product(left, right)
        return term if len(term.factors) <= _MAX_FACTORS else self.unmerged_product(left, right)

    def unmerged_product(self, left: Monomial, right: Monomial) -> Monomial:
        """Multiply two terms without merging factors: a factor that cancelled would not propagate NaN."""
        exponent = -1 if all(n < 0 for _, n in right.factors) else 1
        left, second = self.as_factor(left), self.item_of(right.power(exponent))
        if left.factors == ((second, 1),):
            return Monomial.of(self.apply(Op.MUL if exponent > 0 else Op.DIV, self.item_of(left), second))
        return left.times(Monomial.of(second, exponent))

    def node(self, number: int, *ops: Op) -> Node | None:
        item = self.items[number]
        return item if isinstance(item, Node) and item.op in ops else None

    def terms(self, number: int) -> Sum:
        """The terms of an item that is known to be a sum."""
        return self.items[number]  # type: ignore[return-value]

    def reachable(self) -> Sequence[int]:
        """List the subexpressions that the outputs need, in post-order."""
        if self._reachable is None:
            self._reachable = post_order(self.outputs, self.operands.__getitem__)
        return self._reachable

    def nodes(self, *ops: Op) -> list[tuple[int, Node]]:
        """List the reachable nodes of these operations with their numbers, in post-order."""
        items: list[Any] = self.items
        lengths = self.lengths
        return [(n, items[n]) for n in self.reachable() if not lengths[n] and items[n].op in ops]

    def sums(self, min_terms: int = 1) -> list[tuple[int, Sum]]:
        """List the reachable sums with their numbers, in post-order."""
        items: list[Any] = self.items
        lengths = self.lengths
        return [(n, items[n]) for n in self.reachable() if lengths[n] >= min_terms]

    def used_outside_sums(self) -> set[int]:
        """Find the subexpressions that feed an output, an IR node or a denominator with no sum in between."""
        found = set(self.outputs)
        for number in reversed(self.reachable()):
            if not (length := self.lengths[number]) or (length == 1 and number in found):
                found.update(self.operands[number])
            else:
                found.update([base for term in self.terms(number) for base, n in term.factors if n < 0])
        return found

    def rewritten(self, rule: ItemRule, new: "SumOfProducts | None" = None) -> "SumOfProducts":
        """Rebuild the DAG with `rule` applied to each subexpression, inlining its results into products."""
        into = self.empty() if new is None else new
        moved: dict[int, Monomial] = {}
        renamed = [_NOT_ONE_ITEM] * len(self.items)  # for each old item, the new one that it became

        def move(term: Monomial) -> Monomial:
            kept = {}
            for base, exponent in term.factors:
                kept[renamed[base]] = exponent
            if len(kept) == len(term.factors) and _NOT_ONE_ITEM not in kept:
                return new_term((tuple(kept.items()), term.scale, term.is_negative))
            result = new_term(((), term.scale, term.is_negative))
            for base, exponent in term.factors:
                factor = moved[base] if -2 <= exponent <= 2 else into.as_factor(moved[base])
                result = into.product(result, factor.power(exponent))
            return result

        for number in sorted(self.reachable()):
            if length := self.lengths[number]:
                terms = tuple(map(move, self.terms(number)))
                result = rule(into, number, terms) or into.sum_of(terms)
                result = result if length > 1 else into.as_factor(result)
            else:
                node: Any = self.items[number]
                if node.args:
                    args = tuple([into.item_of(moved[arg]) for arg in node.args])
                    node = new_node((node.op, args, node.value, node.kind))
                result = rule(into, number, node) or Monomial.of(into.add_node(node, self.levels[number]))
            moved[number], factors = result, result.factors
            if len(factors) == 1 == factors[0][1] and result.scale == ONE and not result.is_negative:
                renamed[number] = same = factors[0][0]
                if self._tracks_ranges:
                    into.limit_range(same, self.range_spans[number])
        into.outputs = [into.item_of(moved[output]) for output in self.outputs]
        into.no_reassoc = {renamed[number] for number in self.no_reassoc} - {_NOT_ONE_ITEM}
        return into

    def range_span(self, terms: Iterable[Monomial]) -> float:
        """Estimate the fraction of the floating-point exponent range that a sum may span."""
        spans, widest = self.range_spans, 0.0
        for term in terms:
            span = 0.0
            for base, exponent in term.factors:
                span += spans[base] * abs(exponent)
            if span >= 1 or (term.scale != ONE and self._is_extreme(term.scale)):
                return 1
            widest = max(widest, span)
        return widest

    def limit_range(self, number: int, span: float) -> None:
        """Record that a subexpression spans at most this fraction of the exponent range."""
        if span < self.range_spans[number]:
            self.range_spans[number] = span

    def _may_fill_range(self, node: Node) -> bool:
        if self.is_range_tight or node.op in _NARROW_RANGE_OPS:
            return node.op not in _NARROW_RANGE_OPS
        return node.op in STEEP_OPS or any(self.range_spans[arg] for arg in node.args)

    def _stays_in_range(self, term: Monomial) -> bool:
        """Whether the term's factors can be multiplied in any order without overflow or underflow."""
        if len(factors := term.factors) < 2 or (
            len(factors) == 2 and abs(factors[0][1] * factors[1][1]) == 1
        ):
            return True
        spans, levels = self.range_spans, self.levels
        large = [spans[base] * abs(n) for base, n in term.factors if levels[base] and spans[base]]
        for base, _ in term.factors:
            if not levels[base] and (self.is_range_tight or spans[base]):
                large.append(1)  # hoisted factors count as one
                break
        # A power that is not known to be in range counts as that many factors.
        return sum([math.ceil(span - 1e-9) for span in large]) <= 2 or sum(large) <= 1 + 1e-9

    def _is_extreme(self, scale: Constant) -> bool:
        return abs(scale.exponent + scale.bits) > self._max_exponent

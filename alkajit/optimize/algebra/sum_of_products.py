"""The form on which reassociation works: a DAG of n-ary sums of monomials, and of opaque IR nodes."""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from alkajit.ir import Constant, Node, Op
from alkajit.ir.constants import evaluate
from alkajit.optimize.powers import MAX_DEGREE
from alkajit.optimize.rewriting import post_order

ONE = Constant.of(1)
_MAX_FACTORS = 24
_MAX_INVERSE_DEGREE = 5  # a reciprocal's rounding error grows with its power
_NARROW_RANGE_OPS = (Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.ATAN, Op.ATAN2, Op.LOG)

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

    @classmethod
    def of(cls, item: int, exponent: int = 1) -> "Monomial":
        return cls(((item, exponent),))

    @property
    def negated(self) -> "Monomial":
        return Monomial(self.factors, self.scale, not self.is_negative)

    @property
    def unsigned(self) -> "Monomial":
        return Monomial(self.factors, self.scale)

    @property
    def coefficient(self) -> Constant:
        return self.scale._replace(negative=int(self.is_negative))

    @property
    def n_operands(self) -> int:
        return len(self.factors) + (self.scale != ONE)

    @property
    def is_exact(self) -> bool:
        """Whether the term needs no rounding of its own: a constant, or one factor times a power of 2."""
        return not self.factors or len(self.factors) == 1 == self.factors[0][1] == self.scale.mantissa

    def times(self, other: "Monomial") -> "Monomial":
        """Multiply, unchecked. A factor that cancels gets exponent 0, which is invalid: see `product`."""
        factors = self.factors or other.factors
        if self.factors and other.factors:
            exponents = dict(self.factors)
            for base, exponent in other.factors:
                exponents[base] = exponents.get(base, 0) + exponent
            factors = tuple(exponents.items())
        left, right = self.scale, other.scale
        scale = left if right == ONE else right if left == ONE else fold(operator.mul, left, right)
        return Monomial(factors, scale, self.is_negative != other.is_negative)

    def power(self, degree: int) -> "Monomial":
        if degree == 1:
            return self
        scale = ONE if self.scale == ONE else fold(operator.pow, self.scale, Constant.of(degree))
        factors = tuple([(base, exponent * degree) for base, exponent in self.factors])
        return Monomial(factors, scale, self.is_negative and degree % 2 == 1)


Sum = tuple[Monomial, ...]  # a product is a sum of one term
Item = Node | Sum  # the arguments of a node are item numbers
# Takes the new DAG, an old item's number, and that item on new operands. Returning None keeps the item.
ItemRule = Callable[["SumOfProducts", int, Item], Monomial | None]


@functools.lru_cache(maxsize=4096)
def fold(function: Callable[..., object], *operands: Constant) -> Constant:
    """Constant-fold a function of constants, with memoisation."""
    return evaluate(function, operands)


def operands_of(item: Item) -> Sequence[int]:
    return item.args if isinstance(item, Node) else [base for term in item for base, _ in term.factors]


class SumOfProducts:
    """A hash-consed DAG of numbered subexpressions (`items`), each an IR node or a sum of monomials.

    Coefficients within 2**±`max_exponent` may be reassociated freely. If `is_range_tight`, values may fill
    the whole floating-point range, so no product is formed that could overflow or underflow.
    """

    def __init__(self, max_exponent: int, is_range_tight: bool) -> None:
        self.items: list[Item] = []
        self.levels: list[int] = []  # higher for what varies more often: per call, per point, per iteration
        self.range_spans: list[float] = []  # by item: the fraction of the exponent range that it may span
        self.outputs: list[int] = []
        self.no_reassoc: set[int] = set()  # the nodes that must keep their rounding
        self._max_exponent = max_exponent
        self.is_range_tight = is_range_tight
        self._numbers: dict[Item, int] = {}

    def copy(self) -> "SumOfProducts":
        other = copy.copy(self)
        other.items, other.levels = self.items.copy(), self.levels.copy()
        other.range_spans, other._numbers = self.range_spans.copy(), self._numbers.copy()
        return other

    def add(self, item: Item, level: int | None = None) -> int:
        """Intern a subexpression: return its number, appending it only if no equal one exists."""
        number = self._numbers.setdefault(item, len(self.items))
        return self.append(item, level) if number == len(self.items) else number

    def append(self, item: Item, level: int | None = None) -> int:
        if level is None:
            level = functools.reduce(operator.or_, map(self.levels.__getitem__, operands_of(item)), 0)
        self.items.append(item)
        self.levels.append(level)
        self.range_spans.append(self.range_span(item) if self.is_range_tight else 0)
        return len(self.items) - 1

    def apply(self, op: Op, *args: int) -> int:
        return self.add(Node(op, args, None, op.spec.result))

    def constant_at(self, number: int) -> Constant | None:
        item = self.items[number]
        return item.constant if isinstance(item, Node) else None

    def constant(self, value: Constant | float) -> int:
        return self.add(Node(Op.CONST, (), value if isinstance(value, Constant) else Constant.of(value)))

    def constant_term(self, value: Constant) -> Monomial:
        if not value.mantissa:
            return Monomial.of(self.constant(value))
        return Monomial((), value._replace(negative=0), bool(value.negative))

    def item_of(self, term: Monomial) -> int:
        """Intern a monomial as a subexpression, and return its number."""
        factors = term.factors
        if not factors:
            return self.constant(term.coefficient)
        is_item = len(factors) == 1 == factors[0][1] and term.scale == ONE and not term.is_negative
        return factors[0][0] if is_item else self.add((term,))

    def term_of(self, number: int) -> Monomial:
        """Return subexpression `number` as a monomial, undoing `item_of` and `as_factor`."""
        term = Monomial.of(number)
        while term.n_operands == 1 == term.factors[0][1]:
            item = self.items[term.factors[0][0]]
            if isinstance(item, Node) or len(item) > 1:
                break
            term = item[0].negated if term.is_negative else item[0]
        return term

    def as_factor(self, term: Monomial) -> Monomial:
        """Wrap a product as one signed factor, so that its own factors stay together. A constant stays."""
        return Monomial(((self.item_of(term.unsigned), 1),), ONE, term.is_negative) if term.factors else term

    def sum_of(self, terms: Iterable[Monomial]) -> Monomial:
        """Return the sum of the terms as one factor. A sum and its negation share one subexpression."""
        item = tuple(sorted(terms))
        if len(item) == 1:
            return item[0]
        if item not in self._numbers and (opposite := tuple([t.negated for t in item])) in self._numbers:
            return Monomial.of(self._numbers[opposite]).negated
        return Monomial.of(self.add(item))

    def product(self, left: Monomial, right: Monomial) -> Monomial:
        """Multiply two terms, merging their factors unless that could leave the range or lose accuracy."""
        term = left.times(right)
        # An extreme coefficient may be what keeps a product in range, as G does in G*m1*m2.
        extremes = self._is_extreme(left) + self._is_extreme(right)
        if extremes == 2 or (extremes and left.factors and right.factors):
            return self.as_factor(left).times(self.as_factor(right))
        if self.is_range_tight and not self._stays_in_range(term):
            left, right = self.as_factor(left), right if right.n_operands == 1 else self.as_factor(right)
            term = left.times(right)
        degrees_fit = all(n and -_MAX_INVERSE_DEGREE <= n <= MAX_DEGREE for _, n in term.factors)
        can_merge = degrees_fit and len(term.factors) <= _MAX_FACTORS
        return term if can_merge else self.unmerged_product(left, right)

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

    def reachable(self) -> list[int]:
        """List the subexpressions that the outputs need, in post-order."""
        return post_order(self.outputs, lambda number: operands_of(self.items[number]))

    def sums(self) -> list[tuple[int, Sum]]:
        return [(n, item) for n in self.reachable() if not isinstance(item := self.items[n], Node)]

    def used_outside_sums(self) -> set[int]:
        """Find the subexpressions that feed an output, an IR node or a denominator with no sum in between."""
        found = set(self.outputs)
        for number in reversed(self.reachable()):
            item = self.items[number]
            if isinstance(item, Node):
                found.update(item.args)
            else:
                is_outside = len(item) == 1 and number in found
                found.update(base for term in item for base, n in term.factors if n < 0 or is_outside)
        return found

    def rewritten(self, rule: ItemRule) -> "SumOfProducts":
        """Rebuild the DAG with `rule` applied to each subexpression, inlining its results into products."""
        new, moved = SumOfProducts(self._max_exponent, self.is_range_tight), dict[int, Monomial]()
        renamed: dict[int, int] = {}  # the old items that became a single new item

        def move(term: Monomial) -> Monomial:
            kept = {renamed[base]: n for base, n in term.factors if base in renamed}
            if len(kept) == len(term.factors):
                return Monomial(tuple(kept.items()), term.scale, term.is_negative)
            result = Monomial((), term.scale, term.is_negative)
            for base, exponent in term.factors:
                factor = moved[base] if abs(exponent) <= 2 else new.as_factor(moved[base])
                result = new.product(result, factor.power(exponent))
            return result

        for number in sorted(self.reachable()):
            item: Item = self.items[number]
            if isinstance(item, Node):
                item = item._replace(args=tuple([new.item_of(moved[arg]) for arg in item.args]))
                result = rule(new, number, item) or Monomial.of(new.add(item, self.levels[number]))
            else:
                terms = tuple(map(move, item))
                result = rule(new, number, terms) or new.sum_of(terms)
                result = result if len(terms) > 1 else new.as_factor(result)
            moved[number] = result
            if result.factors and result == Monomial.of(result.factors[0][0]):
                renamed[number] = same = result.factors[0][0]
                new.range_spans[same] = min(new.range_spans[same], self.range_spans[number])
        new.outputs = [new.item_of(moved[output]) for output in self.outputs]
        new.no_reassoc = {renamed[number] for number in self.no_reassoc if number in renamed}
        return new

    def range_span(self, item: Item) -> float:
        """Estimate the fraction of the floating-point exponent range that a subexpression may span."""
        if isinstance(item, Node):
            return float(item.op not in _NARROW_RANGE_OPS)
        spans = self.range_spans
        widest = max(self._is_extreme(t) + sum([spans[b] * abs(n) for b, n in t.factors]) for t in item)
        return min(1, widest)

    def _stays_in_range(self, term: Monomial) -> bool:
        """Whether the term's factors can be multiplied in any order without overflow or underflow."""
        spans, levels = self.range_spans, self.levels
        large = [spans[base] * abs(n) for base, n in term.factors if levels[base] and spans[base]]
        large += [1] * any(not levels[base] for base, _ in term.factors)  # hoisted factors count as one
        return len(large) <= 2 or sum(large) <= 1 + 1e-9

    def _is_extreme(self, term: Monomial) -> bool:
        return abs(term.scale.magnitude) > self._max_exponent

"""A program as sums of products, whose terms have no order yet."""

import copy
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from alkajit.ir import Constant, Node, Op
from alkajit.ir.constants import evaluate
from alkajit.optimize.powers import LARGEST_DEGREE

ONE = Constant.of(1)
_MOST_FACTORS = 24
_LARGEST_INVERSE_DEGREE = 5  # a reciprocal's rounding error grows with its power
_MODERATE = (Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.ATAN, Op.ATAN2, Op.LOG)

# Items and their whole exponents. They keep the order in which they were written, for as long as no pass
# gains from another, since that order is known to stay in range.
Factors = tuple[tuple[int, int], ...]


class Monomial(NamedTuple):
    """Its size is finite and positive. Any other constant is a factor, so that 0 * NaN is still NaN."""

    factors: Factors
    size: Constant = ONE
    is_negative: bool = False

    @classmethod
    def of(cls, item: int, exponent: int = 1) -> "Monomial":
        return cls(((item, exponent),))

    @property
    def negated(self) -> "Monomial":
        return Monomial(self.factors, self.size, not self.is_negative)

    @property
    def unsigned(self) -> "Monomial":
        return Monomial(self.factors, self.size)

    @property
    def coefficient(self) -> Constant:
        return self.size._replace(negative=int(self.is_negative))

    @property
    def parts(self) -> int:
        return len(self.factors) + (self.size != ONE)

    @property
    def is_plain(self) -> bool:
        """Whether it is a constant, or one value that no rounding touches."""
        return not self.factors or len(self.factors) == 1 == self.factors[0][1] == self.size.mantissa

    def times(self, other: "Monomial") -> "Monomial":
        """A factor that cancels gets the exponent 0, which no item may have. `Forms.product` avoids it."""
        factors = self.factors or other.factors
        if self.factors and other.factors:
            exponents = dict(self.factors)
            for base, exponent in other.factors:
                exponents[base] = exponents.get(base, 0) + exponent
            factors = tuple(exponents.items())
        left, right = self.size, other.size
        size = left if right == ONE else right if left == ONE else fold(operator.mul, left, right)
        return Monomial(factors, size, self.is_negative != other.is_negative)

    def power(self, degree: int) -> "Monomial":
        if degree == 1:
            return self
        size = ONE if self.size == ONE else fold(operator.pow, self.size, Constant.of(degree))
        factors = tuple([(base, exponent * degree) for base, exponent in self.factors])
        return Monomial(factors, size, self.is_negative and degree % 2 == 1)


Sum = tuple[Monomial, ...]  # a product is a sum of one term
Item = Node | Sum  # a node's arguments are items
# Gets the new forms, an old item's number, and that item on new operands. None keeps it.
Rule = Callable[["Forms", int, Item], Monomial | None]


@functools.lru_cache(maxsize=4096)
def fold(function: Callable[..., object], *operands: Constant) -> Constant:
    return evaluate(function, operands)


def operands_of(item: Item) -> Sequence[int]:
    return item.args if isinstance(item, Node) else [base for term in item for base, _ in term.factors]


class Forms:
    """Items by number. Coefficients move freely up to 2**`largest_magnitude`, and down to its inverse.

    If `is_tight`, values may fill the whole range, and no product may arise that could leave it.
    """

    def __init__(self, largest_magnitude: int, is_tight: bool) -> None:
        self.items: list[Item] = []
        self.levels: list[int] = []  # higher for what changes more often: by the call, the point, a loop
        self.shares: list[float] = []  # of the range's exponents, that each can take
        self.outputs: list[int] = []
        self.fixed: set[int] = set()  # the nodes that must keep their rounding
        self._largest_magnitude = largest_magnitude
        self.is_tight = is_tight
        self._numbers: dict[Item, int] = {}

    def copy(self) -> "Forms":
        other = copy.copy(self)
        other.items, other.levels, other.shares = self.items.copy(), self.levels.copy(), self.shares.copy()
        other._numbers = self._numbers.copy()
        return other

    def add(self, item: Item, level: int | None = None) -> int:
        """Equal items are one."""
        number = self._numbers.setdefault(item, len(self.items))
        return self.append(item, level) if number == len(self.items) else number

    def append(self, item: Item, level: int | None = None) -> int:
        if level is None:
            level = functools.reduce(operator.or_, map(self.levels.__getitem__, operands_of(item)), 0)
        self.items.append(item)
        self.levels.append(level)
        self.shares.append(self.share(item) if self.is_tight else 0)
        return len(self.items) - 1

    def apply(self, op: Op, *args: int) -> int:
        return self.add(Node(op, args, None, op.spec.result))

    def constant(self, value: Constant | float) -> int:
        return self.add(Node(Op.CONST, (), value if isinstance(value, Constant) else Constant.of(value)))

    def number(self, value: Constant) -> Monomial:
        if not value.mantissa:
            return Monomial.of(self.constant(value))
        return Monomial((), value._replace(negative=0), bool(value.negative))

    def value(self, term: Monomial) -> int:
        """The item that equals it."""
        factors = term.factors
        if not factors:
            return self.constant(term.coefficient)
        is_plain = len(factors) == 1 == factors[0][1] and term.size == ONE and not term.is_negative
        return factors[0][0] if is_plain else self.add((term,))

    def term_of(self, number: int) -> Monomial:
        """The reverse of `value` and `whole`."""
        term = Monomial.of(number)
        while term.parts == 1 == term.factors[0][1]:
            item = self.items[term.factors[0][0]]
            if isinstance(item, Node) or len(item) > 1:
                break
            term = item[0].negated if term.is_negative else item[0]
        return term

    def whole(self, term: Monomial) -> Monomial:
        """As a constant, or as one factor."""
        return Monomial(((self.value(term.unsigned), 1),), ONE, term.is_negative) if term.factors else term

    def total(self, terms: Iterable[Monomial]) -> Monomial:
        """Their sum as a factor. A sum and its negative are one item."""
        item = tuple(sorted(terms))
        if len(item) == 1:
            return item[0]
        if item not in self._numbers and (opposite := tuple([t.negated for t in item])) in self._numbers:
            return Monomial.of(self._numbers[opposite]).negated
        return Monomial.of(self.add(item))

    def product(self, left: Monomial, right: Monomial) -> Monomial:
        """Their factors join where that is harmless."""
        term = left.times(right)
        # Such a coefficient may be what keeps a product in range, as G does in G*m1*m2.
        extremes = self._is_extreme(left) + self._is_extreme(right)
        if extremes == 2 or (extremes and left.factors and right.factors):
            return self.whole(left).times(self.whole(right))
        if self.is_tight and not self._stays_in_range(term):
            left, right = self.whole(left), right if right.parts == 1 else self.whole(right)
            term = left.times(right)
        if len(term.factors) <= _MOST_FACTORS and all(
            n and -_LARGEST_INVERSE_DEGREE <= n <= LARGEST_DEGREE for _, n in term.factors
        ):
            return term
        return self.product_apart(left, right)

    def product_apart(self, left: Monomial, right: Monomial) -> Monomial:
        """No factors join. One that cancelled would no longer pass on its NaN."""
        exponent = -1 if all(n < 0 for _, n in right.factors) else 1
        left, second = self.whole(left), self.value(right.power(exponent))
        if left.factors == ((second, 1),):
            return Monomial.of(self.apply(Op.MUL if exponent > 0 else Op.DIV, self.value(left), second))
        return left.times(Monomial.of(second, exponent))

    def node(self, number: int, *ops: Op) -> Node | None:
        item = self.items[number]
        return item if isinstance(item, Node) and item.op in ops else None

    def needed(self) -> list[int]:
        """What the outputs need, each after its operands."""
        order: list[int] = []
        seen: set[int] = set()
        pending = self.outputs[::-1]  # ~number stands for an item whose operands are done
        while pending:
            if (number := pending.pop()) < 0:
                order.append(~number)
            elif number not in seen:
                seen.add(number)
                pending.append(~number)
                pending += operands_of(self.items[number])[::-1]
        return order

    def sums(self) -> list[tuple[int, Sum]]:
        return [(n, item) for n in self.needed() if not isinstance(item := self.items[n], Node)]

    def use_counts(self, needed: Iterable[int]) -> Counter[int]:
        return Counter([*self.outputs, *(one for n in needed for one in operands_of(self.items[n]))])

    def unsummed(self) -> set[int]:
        """The items that reach an output, a function or a denominator other than as a part of a sum."""
        found = set(self.outputs)
        for number in reversed(self.needed()):
            item = self.items[number]
            if isinstance(item, Node):
                found.update(item.args)
            else:
                is_unsummed = len(item) == 1 and number in found
                found.update(base for term in item for base, n in term.factors if n < 0 or is_unsummed)
        return found

    def rewritten(self, rule: Rule) -> "Forms":
        """What a sum or a node becomes joins the products that have it as a factor."""
        new, moved = Forms(self._largest_magnitude, self.is_tight), dict[int, Monomial]()
        renamed: dict[int, int] = {}  # those that are still one item

        def move(term: Monomial) -> Monomial:
            kept = {renamed[base]: n for base, n in term.factors if base in renamed}
            if len(kept) == len(term.factors):
                return Monomial(tuple(kept.items()), term.size, term.is_negative)
            result = Monomial((), term.size, term.is_negative)
            for base, exponent in term.factors:
                factor = moved[base] if abs(exponent) <= 2 else new.whole(moved[base])
                result = new.product(result, factor.power(exponent))
            return result

        for number in sorted(self.needed()):
            item: Item = self.items[number]
            if isinstance(item, Node):
                item = item._replace(args=tuple([new.value(moved[arg]) for arg in item.args]))
                result = rule(new, number, item) or Monomial.of(new.add(item, self.levels[number]))
            else:
                terms = tuple(map(move, item))
                result = rule(new, number, terms) or new.total(terms)
                result = result if len(terms) > 1 else new.whole(result)
            moved[number] = result
            if result.factors and result == Monomial.of(result.factors[0][0]):
                renamed[number] = same = result.factors[0][0]
                new.shares[same] = min(new.shares[same], self.shares[number])
        new.outputs = [new.value(moved[output]) for output in self.outputs]
        new.fixed = {renamed[number] for number in self.fixed if number in renamed}
        return new

    def share(self, item: Item) -> float:
        """The part of the range's exponents that it can take."""
        if isinstance(item, Node):
            return float(item.op not in _MODERATE)
        shares = self.shares
        return min(
            1, max(self._is_extreme(t) + sum([shares[b] * abs(n) for b, n in t.factors]) for t in item)
        )

    def _stays_in_range(self, term: Monomial) -> bool:
        """Whether any of its factors may be multiplied first. Those of the lowest level count as one."""
        large = [
            self.shares[base] * abs(n) for base, n in term.factors if self.levels[base] and self.shares[base]
        ]
        large += [1] * any(not self.levels[base] for base, _ in term.factors)
        return len(large) <= 2 or sum(large) <= 1 + 1e-9

    def _is_extreme(self, term: Monomial) -> bool:
        return abs(term.size.magnitude) > self._largest_magnitude

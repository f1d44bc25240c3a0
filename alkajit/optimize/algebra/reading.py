"""Reads a program's arithmetic as sums of products, where its order does not matter."""

import functools
import operator
from collections.abc import Container

from alkajit.ir import Kind, Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import LONGEST_SUM_WITH_PAIR
from alkajit.ir.constants import FLOAT64_BITS
from alkajit.ir.program import FUSIBLE
from alkajit.optimize.powers import LARGEST_DEGREE
from .forms import ONE, Forms, Monomial, fold

_MOST_FACTORS_TAKEN_APART = 8  # of a product that has other uses


class Reader:
    """It fills the forms. The nodes at the `fixed` positions stay as they are written."""

    def __init__(self, forms: Forms, program: Program, fixed: set[int], uniform: Container[int]) -> None:
        self._forms = forms
        self._nodes = program.nodes
        self._uses = program.use_counts()
        self._open: dict[int, list[Monomial]] = {}  # the sums that more terms may join
        self._fusible: set[int] = set()  # those of them that begin with a part of a complex product
        self._terms: dict[int, Monomial] = {}
        powers = _highest_powers(program)
        levels = dependences(program, lambda number: int(number not in uniform), 1)
        for position, node in enumerate(program.nodes):
            if node.op is Op.CONST and node.kind is Kind.REAL and node.constant:
                self._terms[position] = forms.number(node.constant)
            elif position in fixed or not self._read(position, node):
                item = node._replace(args=tuple(map(self.item, node.args)))
                self._terms[position] = Monomial.of(forms.add(item, levels[position]))
            if position in powers and (term := self._term(position)).parts == 1 == len(term.factors):
                ((base, _),) = term.factors
                forms.shares[base] = min(forms.shares[base], 1 / powers[position])
        forms.fixed = set(map(self.item, fixed))
        forms.outputs = list(map(self.item, program.outputs))

    def item(self, position: int) -> int:
        return self._forms.value(self._term(position))

    def _read(self, position: int, node: Node) -> bool:
        """Whether it became a sum or a product."""
        if node.op is Op.ADD:
            # Only one side can be a sum that was written with this one. The other had brackets.
            first, second = sorted(node.args, key=lambda arg: -len(self._joinable(arg)))
            if first in self._fusible if self._joinable(first) else node.value == FUSIBLE:
                self._fusible.add(position)
            terms = self._open.pop(first) if self._joinable(first) else [self._term(first)]
            terms.append(self._term(second))
            self._open[position] = terms
            return True
        term = None
        if node.op is Op.NEG:
            term = self._term(node.args[0]).negated
        elif node.op is Op.MUL:
            term = self._product(*node.args)
        elif node.op is Op.DIV:
            numerator, denominator = map(self._chain, node.args)
            term = self._forms.product(numerator, denominator.power(-1))
        elif node.op is Op.POW and (exponent := self._nodes[node.args[1]].constant):
            term = self._power(node.args[0], float(exponent))
        if term:
            self._terms[position] = term
        return bool(term)

    def _joinable(self, position: int) -> list[Monomial]:
        return self._open.get(position, []) if self._uses[position] == 1 else []

    def _term(self, position: int) -> Monomial:
        if terms := self._open.pop(position, None):
            self._terms[position] = self._in_order(terms, position in self._fusible)
        return self._terms[position]

    def _in_order(self, terms: list[Monomial], is_fusible: bool) -> Monomial:
        """Plain terms keep their order, since they can cancel without error, as in x - y + tiny.

        So does a lone product. Several bring errors as large as any order does, and come last.
        """
        total, products = self._forms.total, sum(not term.is_plain for term in terms[2:])
        if (len(terms) <= LONGEST_SUM_WITH_PAIR or not products) and not is_fusible:
            terms = [pair, *terms[2:]] if (pair := self._pair(*terms[:2])) else terms
        if sum(not term.is_plain for term in terms) > 1:
            terms = sorted(terms, key=lambda term: not term.is_plain)
        group = terms[:1]
        for term in terms[1:]:
            group = [total([total(group), term])] if term.is_plain else [*group, term]
        return total(group)

    def _is_rounded(self, term: Monomial) -> bool:
        """Whether it is a product, counting one that is nested as a single factor to stay in range."""
        return not term.is_plain or any(not self._forms.term_of(base).is_plain for base, _ in term.factors)

    def _can_factor(self, left: Monomial, right: Monomial) -> bool:
        """Whether their common factors can move out: none is nested, and the rest stays in range."""
        apart = [
            term._replace(factors=tuple(set(term.factors) - set(other.factors)))
            for term, other in ((left, right), (right, left))
        ]
        if self._forms.is_tight and 1 < len(apart[0].factors) < len(left.factors):
            return False
        return set(self._flattened(apart[0]).factors).isdisjoint(self._flattened(apart[1]).factors)

    def _flattened(self, term: Monomial) -> Monomial:
        """The term with its nested products flattened. They are nested only to stay in range."""
        while self._forms.is_tight:
            parts = [self._forms.term_of(base).power(n) for base, n in term.factors]
            opened = functools.reduce(Monomial.times, parts, term._replace(factors=()))
            if opened == term or not all(n for _, n in opened.factors):
                break
            term = opened
        return term

    def _pair(self, left: Monomial, right: Monomial) -> Monomial | None:
        """The sum of two terms, if it must be exactly 0 at some points."""
        forms = self._forms
        if left.is_negative == right.is_negative:
            return None
        first, second = self._flattened(left), self._flattened(right)
        if self._is_rounded(left) and _shape(first) == _shape(second):
            if _shape(left) == _shape(right) and self._can_factor(left, right):
                return self._difference(left, right)
            return forms.total([self._as_written(first), self._as_written(_aligned(second, first))])
        number, other = sorted((left, right), key=lambda term: len(term.factors))
        if number.factors or other.is_plain:
            return None
        common = Monomial((), other.size)
        ratio = number._replace(size=fold(operator.truediv, number.size, other.size))
        rest = other._replace(size=ONE)
        # A true division makes x/y - 1 vanish. Sums are rounded, and may share a reciprocal instead.
        if _shape(rest)[1] and all(isinstance(forms.items[base], Node) for base, _ in rest.factors):
            if ratio.size == ONE:
                return common.times(forms.total([self._as_written(rest), ratio]))
            if number.size == ONE:
                return forms.total([self._as_written(other), number])
        if rest.is_plain and ratio.size.is_whole and other.size.bits > FLOAT64_BITS:  # (t - 1700000000)/3600
            return common.times(forms.total([rest, ratio]))
        return None

    def _difference(self, left: Monomial, right: Monomial) -> Monomial:
        """It is 0 where the factors are equal: both products are rounded, and in the same steps."""
        forms = self._forms
        shared = tuple([factor for factor in left.factors if factor in right.factors])
        common = Monomial(shared, left.size if left.size == right.size else ONE)
        sides = [
            Monomial(
                tuple([factor for factor in term.factors if factor not in shared]),
                ONE if left.size == right.size else term.size,
                term.is_negative,
            )
            for term in (left, right)
        ]
        if all(map(self._is_rounded, sides)):
            sides = [self._as_written(self._flattened(side)) for side in sides]
        return forms.product(common, forms.total(sides))

    def _as_written(self, term: Monomial) -> Monomial:
        """As one factor, by steps that no later pass regroups or fuses."""
        forms = self._forms
        above = [forms.constant(term.size)] if term.size != ONE else []
        above += [forms.value(Monomial.of(base, n)) for base, n in term.factors if n > 0]
        below = [forms.value(Monomial.of(base, -n)) for base, n in term.factors if n < 0]
        multiply = functools.partial(forms.apply, Op.MUL)
        value = functools.reduce(multiply, above or [forms.constant(1)])
        value = forms.apply(Op.DIV, value, functools.reduce(multiply, below)) if below else value
        fence = forms.apply(Op.FENCE, value)
        forms.shares[fence] = min(forms.shares[fence], forms.share((term,)))
        return Monomial.of(fence)._replace(is_negative=term.is_negative)

    def _chain(self, position: int) -> Monomial:
        """The factors so far. A quotient was written apart, and may be what keeps a product in range."""
        term = self._term(position)
        is_quotient = term.parts > 1 and any(exponent < 0 for _, exponent in term.factors)
        is_shared = len(term.factors) > _MOST_FACTORS_TAKEN_APART and self._uses[position] > 1
        return self._forms.whole(term) if is_quotient or is_shared else term

    def _product(self, *args: int) -> Monomial | None:
        if args[0] == args[1]:
            return self._power(args[0], 2.0)
        first, second = sorted(args, key=lambda arg: -self._term(arg).parts)
        forms, chain, factor = self._forms, self._chain(first), self._term(second)
        if any(map(self._is_scale, args)):
            return forms.whole(forms.whole(chain).times(forms.whole(factor)))
        # A factor that is itself a product had brackets.
        return forms.product(chain, forms.whole(factor) if factor.parts > 1 else factor)

    def _is_scale(self, position: int) -> bool:
        """Whether it is one that complex arithmetic applies, at just this place, to stay in range."""
        op, args, *_ = self._nodes[position]
        return op is Op.SELECT and self._nodes[args[0]].op is Op.BELOW and bool(self._nodes[args[1]].constant)

    def _power(self, position: int, exponent: float) -> Monomial | None:
        halves = 2 * exponent
        if not halves.is_integer() or not 2 < halves <= 2 * LARGEST_DEGREE:
            return None
        forms, base, (degree, has_root) = self._forms, self._term(position), divmod(int(halves), 2)
        if has_root:
            item = forms.value(base)
            return Monomial.of(item, degree).times(Monomial.of(forms.apply(Op.SQRT, item)))
        return forms.whole(base).power(degree)


def _shape(term: Monomial) -> tuple[int, int]:
    """The number of its factors above the line, and minus that below it."""
    above = sum(n for _, n in term.factors if n > 0) + (term.size.mantissa != 1)
    return above, sum(n for _, n in term.factors if n < 0)


def _aligned(term: Monomial, model: Monomial) -> Monomial:
    """With the factors that it shares with the model at the same places."""
    own = [factor for factor in term.factors if factor not in model.factors]
    if len(term.factors) != len(model.factors):
        return term
    return term._replace(factors=tuple([one if one in term.factors else own.pop(0) for one in model.factors]))


def _highest_powers(program: Program) -> dict[int, float]:
    """By the position of the base. A value whose power is in range is itself far within it."""
    found: dict[int, float] = {}
    for op, args, *_ in program.nodes:
        exponent = program.nodes[args[1]].constant if op is Op.POW else None
        if exponent or (op is Op.MUL and args[0] == args[1]):
            found[args[0]] = max(found.get(args[0], 1), abs(float(exponent or 2)))
    return found

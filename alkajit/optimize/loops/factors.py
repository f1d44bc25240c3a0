"""Recognises the functions of a loop's counter that follow a recurrence, and splits a term into them."""

from collections.abc import Callable, Container
from typing import NamedTuple

from alkajit.frontend.functions.complex_functions import unit_by_half_turns
from alkajit.frontend.functions.complex_numbers import plus, times
from alkajit.ir import Op, Term
from alkajit.ir.constants import MAX_DEGREE
from alkajit.optimize.powers import integer_power
from alkajit.optimize.precision.double_words import fenced
from .body import LoopBody

_MAX_GAMMA_SLOPE = 4
_MAX_MONOMIALS = 8
_WAVES = {op: pair for pair in ((Op.COS, Op.SIN), (Op.COSPI, Op.SINPI)) for op in pair}
# By operation, the arguments of the gamma functions that it multiplies, and of those that it divides by.
# Each lacks the shift that follows them, since (x + 1) - 1 would lose the digits of a small x.
GAMMAS: dict[Op, Callable[..., tuple[list[Term], list[Term], int]]] = {
    Op.GAMMA: lambda x: ([x], [], 0),
    Op.BINOMIAL: lambda n, k: ([n], [k, n - k], 1),
    Op.RISING: lambda x, k: ([x + k], [x], 0),
    Op.FALLING: lambda x, k: ([x], [x - k], 1),
}


class Hypergeometric(NamedTuple):
    """A factor whose ratio from one iteration to the next is a constant times a rational function."""

    value: Term
    slope: Term | None = None  # of the exponent, in a power or an exponential
    above: tuple[Term, ...] = ()  # the linear factors of the rational function
    below: tuple[Term, ...] = ()

    def growth(self, count: int) -> Term:
        """The constant to the power `count`, computed directly, since its error recurs at every use."""
        if self.slope is None:
            return self.value.lift(1)
        exponent, base = times(self.slope, self.value.lift(count)), self.value.operands[0]
        if self.value.node.op is Op.EXP:
            return fenced(exponent).apply(Op.EXP)
        degree = float(exponent.constant or 0)
        if base.constant is not None or abs(degree) not in range(1, MAX_DEGREE + 1):
            return base.apply(Op.POW, exponent)
        power = _rounded_power(base, int(abs(degree)))
        return power if degree > 0 else 1 / power


class Wave(NamedTuple):
    """The sine or the cosine of an angle that is affine in the counter."""

    angle: Term
    slope: Term
    ops: tuple[Op, Op]  # that give the angle's cosine and sine
    is_sine: bool


Factor = Hypergeometric | Wave
# A product of factors: the position of each, with 1 if it multiplies and -1 if it divides.
Basis = tuple[tuple[int, int], ...]


class Factors:
    """Writes terms as sums of a coefficient times a basis. `found` holds the factors by their positions."""

    def __init__(self, body: LoopBody, opaque: Container[int]) -> None:
        self._body = body
        self._opaque = opaque
        self._split: dict[int, dict[Basis, Term]] = {}
        self.found: dict[int, Factor] = {}

    def split(self, root: Term) -> dict[Basis, Term]:
        """Map each basis in the term to its coefficient."""
        for term in self._body.terms([root]):
            if factor := self._factor(term):
                self.found[term.position] = factor
                self._split[term.position] = {((term.position, 1),): term.lift(1)}
            elif term.position not in self._opaque and not self._split.keys().isdisjoint(term.node.args):
                monomials = self._distributed(term)
                if 0 < len(monomials) <= _MAX_MONOMIALS:
                    self._split[term.position] = monomials
        return self._monomials(root)

    def _monomials(self, term: Term) -> dict[Basis, Term]:
        return self._split.get(term.position, {(): term})

    def _distributed(self, term: Term) -> dict[Basis, Term]:
        op, zero, parts = term.node.op, term.lift(0), list(map(self._monomials, term.operands))
        if op is Op.NEG:
            return {basis: -coefficient for basis, coefficient in parts[0].items()}
        if op in (Op.ADD, Op.SELECT):
            a, b = parts[-2:]
            combine = plus if op is Op.ADD else term.operands[0].choose
            sums = {basis: combine(a.get(basis, zero), b.get(basis, zero)) for basis in a | b}
            return {basis: value for basis, value in sums.items() if not value.is_constant(0)}
        if op is Op.MUL and min(map(len, parts)) == 1:  # to multiply out two sums would add cancellation
            products = ((p + q, times(a, b)) for p, a in parts[0].items() for q, b in parts[1].items())
            return {tuple(sorted(basis)): coefficient for basis, coefficient in products}
        if op is Op.DIV:
            (below, divisor), *others = parts[1].items()
            if others or any(isinstance(self.found[position], Wave) for position, _ in below):
                below, divisor = (), term.operands[1]
            inverse = tuple((position, -sign) for position, sign in below)
            return {
                tuple(sorted(basis + inverse)): value if divisor.is_constant(1) else value / divisor
                for basis, value in parts[0].items()
            }
        return {}

    def _factor(self, term: Term) -> Factor | None:
        body, op = self._body, term.node.op
        if op not in (*_WAVES, *GAMMAS, Op.EXP, Op.POW):
            return None
        value = body.with_narrow_operands(term)
        if op in GAMMAS:
            return self._gamma_quotient(value)
        *base, argument = value.operands
        if any(map(body.varies, base)) or not (slope := body.slope(argument)):
            return None
        if op in _WAVES:
            return Wave(argument, slope, _WAVES[op], op is _WAVES[op][1])
        return Hypergeometric(value, slope)

    def _gamma_quotient(self, value: Term) -> Hypergeometric | None:
        sides: tuple[list[Term], list[Term]] = [], []
        above, below, shift = GAMMAS[value.node.op](*value.operands)
        for side, arguments in enumerate((above, below)):
            for argument in arguments:
                slope = self._body.slope(argument)
                if not slope or slope.constant is None or not slope.constant.is_integer:
                    return None
                if abs(step := int(slope.constant)) > _MAX_GAMMA_SLOPE:
                    return None
                if step < 0 and value.node.op is Op.RISING:  # the last x + k - 1 would lose a small x
                    return None
                sides[side].extend(plus(argument, value.lift(shift + by)) for by in range(step))
                sides[1 - side].extend(plus(argument, value.lift(shift + by)) for by in range(step, 0))
        return Hypergeometric(value, None, tuple(sides[0]), tuple(sides[1]))


def without_special_cases(body: LoopBody, roots: list[Term]) -> tuple[list[Term], list[Term]]:
    """Strip the frontend's care for special values. Return the terms, and the invariant conditions assumed.

    Where those hold, a new term equals the old one up to rounding, or is not finite.
    """
    assumed: dict[int, Term] = {}
    units: dict[int, Term] = {}  # by the position of a part of exp(I*pi*turns)

    def simplest(term: Term) -> Term | None:
        if term.node.op is not Op.SELECT:
            return None
        condition, usual, special = term.operands
        if not body.varies(condition) and special.constant is not None and special.constant.is_nan:
            assumed[condition.position] = condition
            return usual
        if special.node.op is Op.GAMMA and usual.position == (special + 0.5).apply(Op.FLOOR).position:
            return special
        return usual if _guards_zero(condition, special) or _halves_exponent(condition, special) else None

    def with_half_turns(term: Term) -> Term | None:
        if term.node.op is Op.MUL and any(operand.is_constant(2) for operand in term.operands):
            turns = term.operands[term.operands[0].is_constant(2)]
            unit = unit_by_half_turns(turns)
            units.update({unit.re.position: turns.apply(Op.COSPI), unit.im.position: turns.apply(Op.SINPI)})
        return units.get(term.position)

    return body.rewritten(body.rewritten(roots, with_half_turns), simplest), list(assumed.values())


def _guards_zero(condition: Term, special: Term) -> bool:
    """Whether a select gives `special` where that is 0, in place of its product with a possible infinity."""
    return condition.position == special.lift(0).below(abs(special)).position


def _halves_exponent(condition: Term, special: Term) -> bool:
    """Whether a select belongs to a complex exponential that is split in two where it may overflow."""
    if condition.node.op is not Op.BELOW or condition.operands[1].constant is None:
        return False
    exponent = condition.operands[0]
    return special.position in ((exponent * 0.5).position, exponent.apply(Op.EXP).position)


def _rounded_power(base: Term, degree: int) -> Term:
    return fenced(Term(base.builder, integer_power(base.builder, base.position, degree)))

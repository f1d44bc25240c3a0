"""The identities among related functions, each in the one direction in which it is safe.

A new form is NaN where an input is, stays in range where the old one does, and is within about 3 ulp or
else no less accurate than the old one. It has no sum whose rounded terms could cancel.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from alkajit.ir import Constant, Op, Term
from alkajit.ir.analysis.sensitivity import ranges_of, sensitivity
from alkajit.optimize.shared_calls import cosh_from_sinh
from .matching import Form, Match, Matcher, Product

_MAX_FOURTHS = 9  # each further factor adds a rounding
_FOURTHS = {Constant.ratio(n, 4): n for n in range(-_MAX_FOURTHS, _MAX_FOURTHS + 1, 2)}
_LOG10_E = 0.4342944819032518
_ODD, _EVEN = (Op.SIN, Op.TAN, Op.SINH, Op.TANH, Op.ERF), (Op.COS, Op.COSH)

# Maps the form of a call's operand to that of its partner's, or to None if the call is to stay.
_Relation = Callable[[Form], Form | None]


class Rule(NamedTuple):
    """An identity: the operations that a program must have, and the function that finds its matches."""

    needs: frozenset[Op]
    matches: Callable[[Matcher], Iterator[Match]]


def _quarter_powers(matcher: Matcher) -> Iterator[Match]:
    """Match x**(3/4) and its like, which take two square roots."""

    def build(fourths: int, may_be_negative_zero: bool, x: Term) -> Term:
        whole, rest = divmod(abs(fourths), 4)
        root = x.apply(Op.SQRT)
        power = functools.reduce(operator.mul, [*[x] * whole, *[root] * (rest // 2), root.apply(Op.SQRT)])
        if fourths > 0:
            return power.apply(Op.FENCE)  # or a sum would fuse its last product, on one side of f(a) - f(x)
        return _reciprocal(abs(power) if may_be_negative_zero else power)

    for position in matcher.program.positions(Op.POW):
        base, exponent = matcher.nodes[position].args
        if (constant := matcher.nodes[exponent].constant) in _FOURTHS:
            is_signed = bool(constant.negative) and ranges_of(matcher.program)[base].low < 0
            yield Match(position, functools.partial(build, _FOURTHS[constant], is_signed), [base])


def _logarithms_of_powers(matcher: Matcher) -> Iterator[Match]:
    """Match log(x**c). The exponent must be a fraction, so that a negative x gives NaN in both forms."""
    nodes = matcher.nodes
    for position in matcher.program.positions(Op.LOG):
        power = nodes[nodes[position].args[0]]
        if power.op is Op.POW and (c := nodes[power.args[1]].constant) and float(c) % 1 > 0:
            yield Match(position, lambda x, c: x.apply(Op.LOG) * c, power.args)


def _nested(outer: Op, inner: Op, build: Callable[[Term], Term]) -> Rule:
    """The rule outer(inner(a)) = build(a)."""

    def matches(matcher: Matcher) -> Iterator[Match]:
        for position in matcher.program.positions(outer):
            if (call := matcher.nodes[matcher.nodes[position].args[0]]).op is inner:
                yield Match(position, build, call.args)

    return Rule(frozenset({outer, inner}), matches)


def _derived(
    op: Op,
    partners: list[Op],
    build: Callable[..., Term],
    relation: _Relation = lambda form: form,
    when: Callable[[Matcher, int], bool] = lambda matcher, position: True,
) -> Rule:
    """The rule that a call of `op` is `build` of calls of the `partners`, where those are made anyway."""

    def matches(matcher: Matcher) -> Iterator[Match]:
        calls = matcher.program.positions(op)
        for position in calls if len(calls) > (op in partners) else ():
            form, others = relation(matcher.operand_of(position)), matcher.nodes[position].args[:-1]
            if not form or not (form.numerator or form.denominator):  # constant exponents have their own pass
                continue
            found = [at for one in partners if (at := matcher.call(one, form, *others)) is not None]
            if len(found) == len(partners) and when(matcher, position):
                yield Match(position, build, found, reused_calls=found)

    return Rule(frozenset({op, *partners}), matches)


def _derived_square(op: Op, partner: Op, build: Callable[[Term], Term], only_divisors: bool = False) -> Rule:
    """Like `_derived`, for the square of a call."""

    def matches(matcher: Matcher) -> Iterator[Match]:
        program = matcher.program
        divisors = [factor for at in program.positions(Op.DIV) for factor in matcher.product(at).denominator]
        for position, call in matcher.squares(op).items():
            if only_divisors and divisors.count(position) < program.use_counts[position]:
                continue
            if (found := matcher.call(partner, matcher.operand_of(call))) is not None:
                yield Match(position, build, [found], [call], [found])

    return Rule(frozenset({op, partner}), matches)


def _complement(op: Op, partner: Op) -> Rule:
    """The rule 1 - op(a)**2 = partner(a)**2, where that is called anyway."""

    def matches(matcher: Matcher) -> Iterator[Match]:
        nodes, squares = matcher.nodes, matcher.squares(op)
        for position in matcher.program.positions(Op.ADD) if squares else ():
            for unit, other in nodes[position].args, nodes[position].args[::-1]:
                call = squares.get(nodes[other].args[0]) if nodes[other].op is Op.NEG else None
                if call is None or nodes[unit].constant != Constant.of(1):
                    continue
                if (found := matcher.call(partner, matcher.operand_of(call))) is not None:
                    yield Match(position, lambda f: f * f, [found], [call], [found])

    return Rule(frozenset({op, partner, Op.NEG}), matches)


def _in_products(
    first: Op, second: Op, sign: int, build: Callable[[Term], Term], needs_room: bool = False
) -> Rule:
    """The rule first(a) * second(a)**sign = build(a), on either side of a quotient and among other factors.

    If it `needs_room`, that product may leave the range although the other factors bring it back.
    """

    def merged(product: Product, kept: int, dropped: int, *terms: Term) -> Term:
        factors: list[Term | None] = list(terms)
        factors[kept], factors[dropped] = build(terms[kept].operands[0]), None
        return product.built(factors)

    def matches(matcher: Matcher) -> Iterator[Match]:
        for calls in matcher.with_one_operand(first, second):
            for position in sorted(matcher.products_of(calls[0]) & matcher.products_of(calls[1])):
                product = matcher.product(position)
                factors, above = product.factors, len(product.numerator)
                if not set(calls) <= set(factors) or (needs_room and matcher.is_range_tight and factors[2:]):
                    continue
                one, other = map(factors.index, calls)
                if ((one < above) == (other < above)) == (sign > 0):
                    yield Match(position, functools.partial(merged, product, one, other), factors, calls)

    return Rule(frozenset({first, second}), matches)


def _in_sums(first: Op, second: Op, sign: int, build: Callable[[Term], Term]) -> Rule:
    """The rule k*first(a)**2 + sign*k*second(a)**2 = k*build(a), for any factor k and among other terms."""

    def merged(terms: list[int], changed: dict[int, tuple[Product, int]], *operands: Term) -> Term:
        """Add the terms. Those that are `changed` are products, each with the position of its square."""
        values, given = [], iter(operands)
        for term in terms:
            if term in changed:
                product, square = changed[term]
                factors, index = [next(given) for _ in product.factors], product.factors.index(square)
                factors[index] = build(factors[index].operands[0].operands[0])
            values.append(product.built(factors) if term in changed else next(given))
        return functools.reduce(operator.add, values)

    def matches(matcher: Matcher) -> Iterator[Match]:
        ones = matcher.terms_with_square(first)
        others = {
            (form.scaled(sign), a): terms for (form, a), terms in matcher.terms_with_square(second).items()
        }
        pairs = [pair for key in ones if key in others for pair in itertools.product(ones[key], others[key])]
        for position, terms in matcher.sums() if pairs else ():
            changed, calls = dict[int, tuple[Product, int]](), list[int]()
            for (one, square), (other, partner) in pairs:
                is_free = one != other and changed.keys().isdisjoint((one, other))
                if is_free and terms.count(one) == terms.count(other) == 1:
                    terms.remove(other)
                    changed[one] = matcher.product(one), square
                    calls += matcher.nodes[square].args[0], matcher.nodes[partner].args[0]
            if changed:
                operands = [
                    at for term in terms for at in (changed[term][0].factors if term in changed else [term])
                ]
                yield Match(position, functools.partial(merged, terms, changed), operands, calls)

    return Rule(frozenset({first, second, Op.ADD}), matches)


def _half(form: Form) -> Form:
    return form.scaled(0.5)


def _negated(form: Form) -> Form:
    return form.scaled(-1)


def _positive(form: Form) -> Form | None:
    return form.scaled(-1) if form.scale < 0 else None


def _inverted(form: Form) -> Form | None:
    """The reciprocal, for one of each two forms that are reciprocals."""
    is_chosen = form.denominator and form.denominator > form.numerator
    return Form(1 / form.scale, form.denominator, form.numerator) if is_chosen else None


def _has_nonnegative_base(matcher: Matcher, power: int) -> bool:
    return ranges_of(matcher.program)[matcher.nodes[power].args[0]].low >= 0


def _has_no_cosine(matcher: Matcher, sine: int) -> bool:
    """Whether a sine is alone. With its cosine it is nearly free, and reassociation may derive both."""
    return matcher.call(Op.COS, matcher.operand_of(sine)) is None


def _may_lose_pole(matcher: Matcher, position: int) -> bool:
    return position not in sensitivity(matcher.program).absorbed


def _reciprocal(x: Term) -> Term:
    """1/x, fenced. As a divisor of other factors, its division could not be hoisted out of a grid."""
    return (1 / x).apply(Op.FENCE)


def _unity(a: Term) -> Term:
    return a * 0 + 1  # so that NaN stays NaN


def _double_sine(partner: Term) -> Term:
    (a,) = partner.operands
    return a.apply(Op.SIN) * a.apply(Op.COS) * 2


def _tangent(partner: Term) -> Term:
    (a,) = partner.operands
    return a.apply(Op.SIN) / a.apply(Op.COS)


def _mean_with_reciprocal(x: Term) -> Term:
    return x.apply(Op.MULADD, 0.5, 0.5 / x)


def _other_leg(a: Term) -> Term:
    return ((1 - a) * (1 + a)).apply(Op.SQRT)


# In the order in which they are tried: first those that remove calls, and then those that replace them.
RULES = (
    Rule(frozenset({Op.LOG, Op.POW}), _logarithms_of_powers),
    _nested(Op.LOG, Op.SQRT, lambda a: a.apply(Op.LOG) * 0.5),
    _nested(Op.SIN, Op.ACOS, _other_leg),
    _nested(Op.COS, Op.ASIN, _other_leg),
    _nested(Op.COS, Op.ATAN, lambda a: 1 / a.lift(1).apply(Op.HYPOT, a)),
    Rule(frozenset({Op.POW}), _quarter_powers),
    *(_derived(op, [op], operator.neg, _positive) for op in _ODD),
    *(_derived(op, [op], lambda f: f, _positive) for op in _EVEN),
    _derived(Op.LOG, [Op.LOG], operator.neg, _inverted, _may_lose_pole),
    _derived(Op.LOG10, [Op.LOG], lambda f: f * _LOG10_E),
    _derived(Op.POW, [Op.POW], _reciprocal, _positive),
    _derived(Op.POW, [Op.POW], lambda f: f * f, _half, _has_nonnegative_base),
    _in_sums(Op.COS, Op.SIN, 1, _unity),
    _in_sums(Op.COS, Op.SIN, -1, lambda a: (a * 2).apply(Op.COS)),
    _in_sums(Op.COSH, Op.SINH, -1, _unity),
    _complement(Op.COS, Op.SIN),
    _complement(Op.SIN, Op.COS),
    _in_products(Op.TAN, Op.COS, 1, lambda a: a.apply(Op.SIN)),
    _in_products(Op.TANH, Op.COSH, 1, lambda a: a.apply(Op.SINH)),
    _in_products(Op.SINH, Op.COSH, -1, lambda a: a.apply(Op.TANH)),
    _in_products(Op.SINH, Op.COSH, 1, lambda a: (a * 2).apply(Op.SINH) * 0.5, needs_room=True),
    _derived_square(Op.COS, Op.TAN, lambda t: 1 / (1 + t * t), only_divisors=True),
    _derived_square(Op.COSH, Op.SINH, lambda s: 1 + s * s),
    *(_derived(Op.SIN, [partner], _double_sine, _half, _has_no_cosine) for partner in (Op.SIN, Op.COS)),
    *(_derived(Op.TAN, [partner], _tangent) for partner in (Op.SIN, Op.COS)),
    _derived(Op.SINH, [Op.TANH, Op.COSH], operator.mul),
    _derived(Op.SINH, [Op.SINH, Op.COSH], lambda s, c: s * c * 2, _half),
    _derived(Op.COSH, [Op.EXP], _mean_with_reciprocal),
    _derived(Op.COSH, [Op.EXP], _mean_with_reciprocal, _negated),
    _derived(Op.COSH, [Op.SINH], cosh_from_sinh),
)

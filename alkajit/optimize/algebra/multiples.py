"""Takes sin(k*x), cos(k*x) and exp(k*x) from those of x."""

import operator
from collections import defaultdict

from alkajit.ir import Constant, Node, Op
from .forms import Forms, Item, Monomial, fold

_LARGEST_HARMONIC = 32  # the error grows in proportion
_LONGEST_RATIO_BITS = 32
_POWERS_OF_EXPONENTIALS = (-2, -1, 2)  # whose arguments are rounded as the first is


def share_multiples(forms: Forms) -> Forms:
    powers, harmonics = _multiples(forms, Op.EXP), _harmonics(forms)
    powers = {number: k for number, k in powers.items() if k in _POWERS_OF_EXPONENTIALS}
    if not powers and not harmonics:
        return forms

    def rule(new: Forms, number: int, item: Item) -> Monomial | None:
        if not isinstance(item, Node) or not (k := powers.get(number) or harmonics.get(number)):
            return None
        argument = new.term_of(item.args[0])
        size = fold(operator.truediv, argument.size, Constant.of(abs(k)))
        first = new.value(Monomial(argument.factors, size, argument.is_negative != (k < 0)))
        if item.op is Op.EXP:
            return Monomial.of(new.apply(Op.EXP, first), k)
        sine, cosine = _rotated(new, first, abs(k))
        return cosine if item.op is Op.COS else sine.negated if k < 0 else sine

    return forms.rewritten(rule)


def _multiples(forms: Forms, *ops: Op) -> dict[int, int]:
    """For each of these calls, how many times the least argument of its kind its own is, if that is whole."""
    families: dict[object, list[tuple[int, Monomial]]] = defaultdict(list)
    for number in forms.needed():
        if node := forms.node(number, *ops):
            argument = forms.term_of(node.args[0])
            families[frozenset(argument.factors)].append((number, argument))
    multiples = {}
    for members in (members for members in families.values() if len(members) > 1):
        least = min((argument for _, argument in members), key=lambda argument: float(argument.size))
        for number, argument in (member for member in members if member[0] not in forms.fixed):
            ratio = fold(operator.truediv, argument.coefficient, least.coefficient)
            # An exact argument must not get the rounding error of another.
            if (
                ratio.is_whole
                and ratio.magnitude < _LONGEST_RATIO_BITS
                and (least.is_plain or not argument.is_plain)
            ):
                multiples[number] = int(ratio)
    return multiples


def _harmonics(forms: Forms) -> dict[int, int]:
    """Their error is small beside 1, not beside their value. So only rotations and series take them."""
    multiples = {
        n: k for n, k in _multiples(forms, Op.SIN, Op.COS).items() if 1 < abs(k) <= _LARGEST_HARMONIC
    }
    if not multiples:
        return {}
    families: dict[object, dict[int, Monomial]] = defaultdict(dict)
    for number in multiples.keys() - forms.unsummed():
        node = forms.node(number, Op.SIN, Op.COS)
        assert node
        argument = forms.term_of(node.args[0])
        families[frozenset(argument.factors)][number] = argument
    chosen: dict[int, int] = {}
    for arguments in families.values():
        # 8*x is exact. Its sine may lose digits only beside one whose argument loses about as many.
        rounded = max((abs(multiples[n]) for n, one in arguments.items() if not one.is_plain), default=1)
        members = {n: multiples[n] for n in arguments if abs(multiples[n]) <= 2 * rounded}
        # Otherwise the steps up to the highest cost more than the calls.
        if len(members) > 1 and max(map(abs, members.values())) <= 2 ** len(members):
            chosen |= members
    return chosen


def _rotated(forms: Forms, angle: int, count: int) -> tuple[Monomial, Monomial]:
    """The sine and the cosine of a multiple. Equal steps are shared among all multiples."""
    known = {1: (Monomial.of(forms.apply(Op.SIN, angle)), Monomial.of(forms.apply(Op.COS, angle)))}
    for k in range(2, count + 1):
        (sin_a, cos_a), (sin_b, cos_b) = known[k // 2], known[k - k // 2]
        sine = forms.total([sin_a.times(cos_b), cos_a.times(sin_b)])
        known[k] = sine, forms.total([cos_a.times(cos_b), sin_a.times(sin_b).negated])
    return known[count]

"""Real powers of one base share its logarithm, and a product of exponentials and such powers is one exp.

Taken literally, x**c = exp(c*log(x)) loses a bit for every doubling of c*log(x). So only the fraction of c
goes this way, and the rounding errors of c, of the logarithm and of the product are recovered and put back.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Container
from typing import Any

import numpy as np

from alkajit.ir import Constant, Node, Op
from alkajit.ir.constants import add
from alkajit.optimize.rewriting import corrected
from .forms import Forms, Item, Monomial, fold

_EXPONENT_BOUND = 8  # the whole part adds its own rounding
# A derivative's exponent c - 1 is rounded, so fractions are compared in steps of one over this.
_STEPS = 2**40
_LARGEST_LOGARITHM = 1000


def split_real_powers(forms: Forms, absorbed: Container[int]) -> tuple[Forms, set[int]]:
    """Into a whole power and a fraction, which x**c and x**(c - 1) share. It also gives the fractions."""
    by_base: dict[int, list[tuple[int, Constant]]] = defaultdict(list)
    for number in forms.needed():
        node = forms.node(number, Op.POW)
        constant = node and number not in forms.fixed and forms.node(node.args[1], Op.CONST)
        if node and constant and (exponent := constant.constant):
            value = float(exponent)
            if abs(value) < _EXPONENT_BOUND and not (2 * value).is_integer():
                by_base[node.args[0]].append((number, exponent))
    parts, unsummed = {}, forms.unsummed() if by_base else ()
    for powers in (powers for powers in by_base.values() if len(powers) > 1):
        fractions: dict[int, Constant] = {}  # by their rounded values
        # A positive fraction serves a negative power too. That has a pole at 0, where it then gives NaN.
        for number, exponent in sorted(powers, key=lambda power: power[1].negative):
            fraction = _minus(exponent, Constant.of(whole := math.trunc(float(exponent))))
            key = round(float(fraction) * _STEPS)
            may_lose_pole = number not in absorbed and number not in unsummed
            if exponent.negative and may_lose_pole and key + _STEPS in fractions:
                key, whole = key + _STEPS, whole - 1
            shared = fractions.setdefault(key, fraction)
            parts[number] = whole, shared, _minus(_minus(exponent, Constant.of(whole)), shared)
    shared_powers: set[int] = set()

    def rule(new: Forms, number: int, item: Item) -> Monomial | None:
        if number not in parts or not isinstance(item, Node):
            return None
        (whole, fraction, excess), base = parts[number], item.args[0]
        shared_powers.add(power := new.apply(Op.POW, base, new.constant(fraction)))
        result = Monomial.of(power)
        if whole:  # an odd power of -0.0 would flip the result's sign
            result = result.times(Monomial.of(new.apply(Op.ABS, base), whole))
        if excess.mantissa:
            finite_log = _finite_or_zero(new, new.apply(Op.LOG, base))
            nudge = new.apply(Op.MULADD, new.constant(excess), finite_log, new.constant(1))
            result = result.times(Monomial.of(nudge))
        return result

    return forms.rewritten(rule) if parts else forms, shared_powers


def merge_exponentials(forms: Forms, fractional_powers: set[int], dtype: np.dtype[Any]) -> Forms:
    """Those merge that are always together and change as often, so the calls never grow in number."""
    needed = forms.needed()
    places: dict[int, list[tuple[int, int, int]]] = {
        number: []
        for number in needed
        if number not in forms.fixed and (number in fractional_powers or _is_of_a_product(forms, number))
    }
    alone = set(forms.outputs)
    for number in needed if places else ():
        item = forms.items[number]
        if isinstance(item, Node):
            alone.update(item.args)
            continue
        for index, term in enumerate(item):
            for base, exponent in term.factors:
                if base in places:
                    places[base].append((number, index, exponent))
    together: dict[object, list[int]] = defaultdict(list)
    for number in sorted(places):
        members = together[number if number in alone else (forms.levels[number], *places[number])]
        has_two_powers = number in fractional_powers and not fractional_powers.isdisjoint(members)
        (together[number] if has_two_powers else members).append(number)
    groups = {
        n: members
        for members in together.values()
        for n in members
        if len(members) > 1 or n in fractional_powers
    }
    nodes: dict[int, Node] = {}

    def rule(new: Forms, number: int, item: Item) -> Monomial | None:
        if number not in groups or not isinstance(item, Node):
            return None
        nodes[number] = item
        if number != groups[number][-1]:
            return Monomial(())
        members = [nodes[member] for member in groups[number]]
        terms = [new.term_of(node.args[0]) for node in members if node.op is Op.EXP]
        argument = new.value(new.total(terms)) if terms else None
        for node in members:
            if node.op is Op.POW:
                return Monomial.of(_power_times_exponential(new, node, argument, dtype))
        assert argument is not None
        return Monomial.of(new.apply(Op.EXP, argument))

    return forms.rewritten(rule) if groups else forms


def _is_of_a_product(forms: Forms, number: int) -> bool:
    """Whether it is an exponential whose argument is rounded already. A sum of those is rounded no worse."""
    node = forms.node(number, Op.EXP)
    return node is not None and not forms.term_of(node.args[0]).is_plain


def _power_times_exponential(forms: Forms, power: Node, argument: int | None, dtype: np.dtype[Any]) -> int:
    apply, base, exact = forms.apply, power.args[0], forms.node(power.args[1], Op.CONST)
    assert exact
    assert exact.constant
    exponent = forms.constant(exact.constant.rounded(dtype))
    log = apply(Op.LOG, base)
    near_base = apply(Op.EXP, log)
    log_error = apply(Op.DIV, apply(Op.ADD, base, apply(Op.NEG, near_base)), near_base)
    # Where the result cannot overflow, only a base of 0 or infinity needs care, which all its powers share.
    at_edge = None
    if argument is None and float(exact.constant) > -0.5:
        limit = apply(Op.DIV, forms.constant(1), near_base) if exact.constant.negative else near_base
        at_edge = apply(Op.SELECT, _is_finite(forms, log), forms.constant(1), limit)
        log, log_error = (_finite_or_zero(forms, one) for one in (log, log_error))
    total = apply(Op.MUL, exponent, log) if argument is None else apply(Op.MULADD, exponent, log, argument)
    rounding = apply(Op.FMA, exponent, log, apply(Op.NEG, total))
    if argument is not None:
        rounding = apply(Op.ADD, rounding, argument)
    elif lost := exact.constant.rounding_error(dtype):  # an argument's own rounding would hide this
        rounding = apply(Op.MULADD, forms.constant(lost), log, rounding)
    rough = apply(Op.EXP, total)
    refined = apply(Op.MULADD, rough, apply(Op.MULADD, exponent, log_error, rounding), rough)
    return corrected(forms, rough, refined) if at_edge is None else apply(Op.MUL, refined, at_edge)


def _is_finite(forms: Forms, logarithm: int) -> int:
    return forms.apply(Op.BELOW, forms.apply(Op.ABS, logarithm), forms.constant(_LARGEST_LOGARITHM))


def _finite_or_zero(forms: Forms, logarithm: int) -> int:
    return forms.apply(Op.SELECT, _is_finite(forms, logarithm), logarithm, forms.constant(0))


def _minus(left: Constant, right: Constant) -> Constant:
    return fold(add, left, fold(operator.neg, right))

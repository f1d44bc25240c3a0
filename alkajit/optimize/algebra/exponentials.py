"""Computes real powers of one base from one logarithm, and merges products of exponentials into one exp.

Taken literally, x**c = exp(c*log(x)) loses a bit for every doubling of c*log(x). So only the fractional part
of c goes this way, and the rounding errors of c, the logarithm and the product are compensated.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from alkajit.ir import Constant, Node, Op
from alkajit.ir.constants import add, fold
from alkajit.optimize.rewriting import refined_unless_nan
from .sum_of_products import ONE, Item, Monomial, SumOfProducts

EXPONENT_BOUND = 8  # the integer part adds its own rounding
# A derivative's exponent c - 1 is rounded, so fractional parts are compared to within one over this.
_STEPS = 2**40
_ZERO, _MAX_LOGARITHM = Constant.of(0), Constant.of(1000)
_EXPONENTS = {Op.MUL: (1, 1), Op.DIV: (1, -1), Op.FENCE: (1,)}  # of the operands of a product as written
_MAX_NESTED = 8  # exponentials that are followed through one sum or product

_Place = tuple[int, int]  # an item, and the index of one of its terms or operands


def split_real_powers(dag: SumOfProducts, infinity_matters: Container[int]) -> tuple[SumOfProducts, set[int]]:
    """Split x**c into an integer and a fractional power, so that x**(c - 1) can reuse the fractional one.

    Return the new DAG and its fractional powers. The powers in `infinity_matters` keep their poles at x = 0.
    """
    by_base: dict[int, list[tuple[int, Constant]]] = defaultdict(list)
    for number, node in dag.nodes(Op.POW):
        if number not in dag.no_reassoc and (exponent := dag.constant_at(node.args[1])):
            value = float(exponent)
            if abs(value) < EXPONENT_BOUND and not (2 * value).is_integer():
                by_base[node.args[0]].append((number, exponent))
    splits, outside_sums = {}, dag.used_outside_sums() if by_base else ()
    guarded, may_merge = set[int](), bool(by_base and dag.nodes(Op.EXP))
    for powers in (powers for powers in by_base.values() if len(powers) > 1):
        fractions: dict[int, Constant] = {}  # by their rounded values
        for number, exponent in sorted(powers, key=lambda power: power[1].negative):
            fraction = _minus(exponent, Constant.of(degree := math.trunc(float(exponent))))
            key = round(float(fraction) * _STEPS)
            if exponent.negative and key + _STEPS in fractions:
                key, degree = key + _STEPS, degree - 1
                # At 0, the positive fraction makes it 0/0. The select against that would prevent a merge.
                if not may_merge or number in infinity_matters or number in outside_sums:
                    guarded.add(number)
            shared = fractions.setdefault(key, fraction)
            splits[number] = degree, shared, _minus(_minus(exponent, Constant.of(degree)), shared)
    shared_powers: set[int] = set()

    def rule(new: SumOfProducts, number: int, item: Item) -> Monomial | None:
        if number not in splits or not isinstance(item, Node):
            return None
        (degree, fraction, excess), base = splits[number], item.args[0]
        shared_powers.add(power := new.apply(Op.POW, base, new.constant(fraction)))
        if number in guarded:
            size = new.apply(Op.ABS, new.apply(Op.LOG, base))
            is_special = new.apply(Op.BELOW, new.constant(_MAX_LOGARITHM), size)
            power = new.apply(Op.SELECT, is_special, new.constant(ONE), power)
        result = Monomial.of(power)
        if degree < -1 and not fraction.negative:  # x**degree alone might be out of range
            result, degree = new.as_factor(result.times(Monomial.of(new.apply(Op.ABS, base), -1))), degree + 1
        if degree:  # an odd power of -0.0 would flip the result's sign
            result = result.times(Monomial.of(new.apply(Op.ABS, base), degree))
        if excess.mantissa:
            finite_log = _finite_or_zero(new, new.apply(Op.LOG, base))
            correction = new.apply(Op.MULADD, new.constant(excess), finite_log, new.constant(ONE))
            result = result.times(Monomial.of(correction))
        return result

    return dag.rewritten(rule) if splits else dag, shared_powers


def merge_exponentials(
    dag: SumOfProducts, powers: set[int], dtype: np.dtype[Any], looks_inside: bool
) -> SumOfProducts:
    """Merge into one exp the exponentials and fractional `powers` that always multiply each other.

    If it `looks_inside`, they may also meet through nested products and sums, as the chain rule leaves them.
    """
    # Merging loses no accuracy where the argument is rounded anyway.
    rounded = (n for n, node in dag.nodes(Op.EXP) if not dag.term_of(node.args[0]).is_exact)
    mergeable = {*powers.intersection(dag.reachable()), *rounded} - dag.no_reassoc
    if len(mergeable) < 2 and not powers:
        return dag
    uses, terms_with = _uses(dag, mergeable, _MAX_NESTED if looks_inside else 0)
    alike: dict[object, list[list[int]]] = defaultdict(list)
    for number in sorted(mergeable):
        candidates = alike[dag.levels[number], *uses[number]]
        for members in candidates:
            # Only within one term is their product known to be in range.
            common = terms_with[members[0]] & terms_with[number]
            if common and (number not in powers or powers.isdisjoint(members)):
                members.append(number)
                terms_with[members[0]] = common
                break
        else:
            candidates.append([number])
    merging = (group for found in alike.values() for group in found if len(group) > 1 or group[0] in powers)
    groups = {number: group for group in merging for number in group}
    nodes: dict[int, Node] = {}

    def rule(new: SumOfProducts, number: int, item: Item) -> Monomial | None:
        if number not in groups or not isinstance(item, Node):
            return None
        nodes[number] = item
        if number != groups[number][-1]:
            return Monomial(())
        members = [nodes[member] for member in groups[number]]
        terms = [new.term_of(node.args[0]) for node in members if node.op is Op.EXP]
        argument = new.item_of(new.sum_of(terms)) if terms else None
        for node in members:
            if node.op is Op.POW:
                return Monomial.of(_power_times_exp(new, node, argument, dtype))
        assert argument is not None
        return Monomial.of(new.apply(Op.EXP, argument))

    return dag.rewritten(rule) if groups else dag


def _uses(
    dag: SumOfProducts, items: set[int], max_nested: int
) -> tuple[dict[int, list[tuple[_Place, int]]], dict[int, set[_Place]]]:
    """For each item, where it is used and to which power, and the terms that have it as a factor.

    A sum is no use of an item that all its terms have to the same power. It passes up to `max_nested` such
    items on to its own users. So two items with equal uses affect the outputs only through their product.
    """
    uses, terms_with = defaultdict(list), defaultdict(set)
    degrees = {
        item: {item: 1} for item in items
    }  # by subexpression, the power of each item that it passes on

    def use(place: _Place, found: Mapping[int, int], passed_on: Container[int] = ()) -> None:
        for item, degree in found.items():
            if item not in passed_on:
                uses[item].append((place, degree))

    for number in dag.reachable():
        if degrees.keys().isdisjoint(dag.operands[number]):
            continue
        if is_sum := dag.lengths[number] > 0:
            products: list[Iterable[tuple[int, int]]] = [term.factors for term in dag.terms(number)]
        elif number not in dag.no_reassoc and (node := dag.node(number, *_EXPONENTS)):
            products = [zip(node.args, _EXPONENTS[node.op], strict=True)]
        else:
            for index, arg in enumerate(dag.operands[number]):
                use((number, index), degrees.get(arg, {}))
            continue
        by_term: list[dict[int, int]] = []
        for index, factors in enumerate(products):
            by_term.append(found := dict[int, int]())
            for base, exponent in factors:
                if is_sum and base in items:
                    terms_with[base].add((number, index))
                for item, degree in degrees.get(base, {}).items():
                    found[item] = found.get(item, 0) + degree * exponent
        common = dict(set(by_term[0].items()).intersection(*map(dict.items, by_term[1:])))
        if 0 < len(common) <= max_nested:
            degrees[number] = common
        for index, found in enumerate(by_term):
            use((number, index), found, degrees.get(number, ()))
    for output in dag.outputs:
        use((output, -1), degrees.get(output, {}))
    return uses, terms_with


def _power_times_exp(dag: SumOfProducts, power: Node, argument: int | None, dtype: np.dtype[Any]) -> int:
    apply, base, exact = dag.apply, power.args[0], dag.constant_at(power.args[1])
    assert exact
    exponent = dag.constant(Constant.of(exact.rounded(dtype)))
    log = apply(Op.LOG, base)
    exp_log = apply(Op.EXP, log)
    log_error = apply(Op.DIV, apply(Op.ADD, base, apply(Op.NEG, exp_log)), exp_log)
    # If the result cannot overflow, only a base of 0 or infinity is special. Its powers reuse that test.
    special_factor = None
    if argument is None and float(exact) > -0.5:
        limit = apply(Op.DIV, dag.constant(ONE), exp_log) if exact.negative else exp_log
        special_factor = apply(Op.SELECT, _is_finite(dag, log), dag.constant(ONE), limit)
        log, log_error = (_finite_or_zero(dag, value) for value in (log, log_error))
    total = apply(Op.MUL, exponent, log) if argument is None else apply(Op.MULADD, exponent, log, argument)
    rounding = apply(Op.FMA, exponent, log, apply(Op.NEG, total))
    if argument is not None:
        rounding = apply(Op.ADD, rounding, argument)
    elif lost := exact.rounding_error(dtype):  # an argument's own rounding would hide this
        rounding = apply(Op.MULADD, dag.constant(Constant.of(lost)), log, rounding)
    rough = apply(Op.EXP, total)
    refined = apply(Op.MULADD, rough, apply(Op.MULADD, exponent, log_error, rounding), rough)
    if special_factor is None:
        return refined_unless_nan(apply, rough, refined)
    return apply(Op.MUL, refined, special_factor)


def _is_finite(dag: SumOfProducts, logarithm: int) -> int:
    return dag.apply(Op.BELOW, dag.apply(Op.ABS, logarithm), dag.constant(_MAX_LOGARITHM))


def _finite_or_zero(dag: SumOfProducts, logarithm: int) -> int:
    return dag.apply(Op.SELECT, _is_finite(dag, logarithm), logarithm, dag.constant(_ZERO))


def _minus(left: Constant, right: Constant) -> Constant:
    return fold(add, left, fold(operator.neg, right))

"""The frontend's shortcuts: each must give what the long way gives."""

import gc
import os
import random
import sys
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.frontend.formula import Formula
from alkajit.frontend.lowering.context import Context
from alkajit.frontend.lowering.polynomials.monomials import Monomials, may_hold_polynomial
from alkajit.frontend.lowering.printed_order import PrintedOrder
from alkajit.frontend.reading.arguments import Arguments
from alkajit.frontend.reading.sympy_dag import Structure
from alkajit.ir import Constant
from alkajit.support import collector
from tests.support import x, y, z
from tests.support.expressions import add, mul


def test_the_quick_test_passes_every_sum_that_has_a_polynomials_variable():
    rng, outcomes = random.Random(0), set()
    factors = [x, y, z, x**2, x**3, 1 / y, sp.sqrt(y), sp.exp(x), sp.exp(2 * x), 2**x, 2 ** (3 * x), sp.S(3)]
    factors += [mul(x, x), sp.Pow(z**2, 2, evaluate=False), z**2, sp.sqrt(z**2), sp.sin(x)]
    for _ in range(2000):
        terms = [mul(*rng.choices(factors, k=rng.randint(1, 2))) for _ in range(4)]
        context = Context(Arguments(), Structure())
        outcomes.add((may_hold_polynomial(context, terms), bool(Monomials(context, terms).variables())))
    assert outcomes == {(False, False), (True, False), (True, True)}


def test_a_long_program_does_not_depend_on_which_equal_parts_are_one_object():
    def model(product):
        long_sum = add(product(), *(sp.sin(n * x) for n in range(1, 31)))  # keeps its factors' stored order
        return [sp.cos(product()), long_sum]

    def fresh():
        sp.core.cache.clear_cache()
        return mul(sp.exp(z), y, sp.sin(x))

    shared = fresh()
    first, second = (Formula([x, y, z], model(make)).lower().program for make in (fresh, lambda: shared))
    assert first == second


def test_factors_of_one_class_are_ordered_as_sympy_prints_them():
    rng = random.Random(0)
    pool = [x, y**2, x + y, x + z + 1, 1 / (y + z), sp.sqrt(x + 2), sp.sin(z), sp.sin(x * y) ** 2, sp.log(y)]
    for _ in range(200):
        product = sp.Mul(*rng.sample(pool, 4))
        order = PrintedOrder(Structure()).of_factors(product)
        assert [product.args[index] for index in order] == product.as_ordered_factors()


def test_an_imaginary_unit_that_is_never_lowered_leaves_a_formula_real():
    q = sp.Function("q")(sp.I * x)
    cases = [
        sp.Piecewise((x, sp.true), (sp.I, y > 0), evaluate=False),
        sp.besselj(0, sp.I, evaluate=False),
        q,
    ]
    for case in cases:
        assert np.isnan(alkajit.lambdify([x, y, q], case + sp.sqrt(y), device="cpu")(1.0, -1.0, 1.0))


def test_constants_round_to_the_nearest_float64():
    rng = random.Random(0)
    for _ in range(3000):
        bits = rng.choice([53, 54, 55, 200])  # 54 bits are a tie
        exponent = rng.choice([-1075, -1022, -1020, 0, 1020, 1022]) + rng.randint(-2, 1) - bits
        exact = (rng.getrandbits(bits) | 1 | 1 << bits - 1) * Fraction(2) ** exponent * rng.choice([1, -1])
        assert float(Constant.ratio(exact.numerator, exact.denominator)) == float(exact)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        with pytest.raises(alkajit.UnboundSymbolError):
            alkajit.lambdify(x, x + y)
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_inherit_a_paused_collector():
    @collector.pausing
    def fork():
        assert not gc.isenabled()
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
        return child

    assert os.waitpid(fork(), 0)[1] == 0


def test_a_long_formula_drops_its_summaries_and_lowers_alike_again(monkeypatch):
    terms = [mul(k + 0.5, sp.sin(k * x), y) for k in range(1, 40)]
    short, long = (Formula([x, y], add(*terms)) for _ in range(2))
    expected = short.lower().program
    monkeypatch.setattr("alkajit.frontend.formula._MAX_KEPT_SUMMARIES", len(terms))
    assert long.lower().program == long.lower().program == short.lower().program == expected
    assert long._structure.size < len(terms) < short._structure.size

"""Each rule of the verifier rejects a program that breaks it, and a pass that breaks one is named."""

import dataclasses
import math
import re

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit import optimize
from alkajit.ir import Constant, Kind, Node, Op, Program, checkpoints
from alkajit.ir.checkpoints import Phase
from alkajit.ir.program import AddFlag, DerivativeRule
from alkajit.ir.verify import InvalidProgram, verify
from tests.support import x, y


def node(op, *args, value=None, kind=None):
    return Node(op, args, value, kind or op.spec.result)


def constant(value, kind=Kind.REAL):
    return node(Op.CONST, value=Constant.of(value), kind=kind)


def program(nodes, outputs=None):
    return Program(tuple(nodes), (len(nodes) - 1,) if outputs is None else outputs, 2, frozenset())


X, TABLE = node(Op.INPUT, value=0), node(Op.INPUT, value=1, kind=Kind.TABLE)
WIDE, THREE = X._replace(kind=Kind.DOUBLE), constant(3, Kind.INT)
RULE = DerivativeRule(max, (), ())
# %1 is a trip count, %2 a counter, %3 a carried value and %4 its next value.
BODY = [X, THREE, node(Op.COUNTER, value=0), node(Op.CARRIED, 2, value=0), node(Op.SIN, 3)]
LOOP = [*BODY, node(Op.LOOP, 2, 1, 0, 4), node(Op.RESULT, 5, value=0)]
SECOND_COUNTER = node(Op.COUNTER, value=1)

# The culprit's position, a part of the message, and the nodes. The last node is the output.
BROKEN = [
    (1, "must come before", [X, node(Op.SIN, 1)]),
    (1, "must come before", [X, node(Op.SIN, -1)]),
    (1, "must be (REAL, REAL), not (REAL)", [X, node(Op.ADD, 0)]),
    (1, "must be (REAL), not (INT)", [THREE, node(Op.SIN, 0)]),
    (1, "must be (BOOL, REAL, REAL)", [X, node(Op.SELECT, 0, 0, 0)]),
    (1, "must be (), not (REAL)", [X, node(Op.INPUT, 0, value=1)]),
    (1, "result must be BOOL, not REAL", [X, node(Op.LT, 0, 0, kind=Kind.REAL)]),
    (0, "result must be REAL or DOUBLE or TABLE", [X._replace(kind=Kind.BOOL)]),
    (0, "only the mixed-precision pass", [WIDE, node(Op.CONVERT, 0)]),
    (0, "a number from 0", [node(Op.INPUT)]),
    (0, "must be a constant", [node(Op.CONST, value=1.5)]),
    (0, "0 or 1", [constant(2, Kind.BOOL)]),
    (0, "must be finite", [constant(math.nan, Kind.INT), node(Op.TO_REAL, 0)]),
    (0, "one or more constants", [node(Op.CONSTANTS, value=()), THREE, node(Op.LOOKUP, 0, 1)]),
    (1, "no such payload", [X, node(Op.MUL, 0, 0, value=AddFlag.FUSIBLE)]),
    (1, "no such payload", [X, node(Op.ADD, 0, 0, value=1)]),
    (1, "a derivative rule", [X, node(Op.CUSTOM_DERIVATIVE, 0, 0)]),
    (1, "a derivative rule", [X, node(Op.CUSTOM_DERIVATIVE, 0, 0, value=RULE._replace(negated=(1,)))]),
    (0, "only 2 inputs", [node(Op.INPUT, value=2)]),
    (1, "only one node", [X, X, node(Op.ADD, 0, 1)]),
    (0, "an output must be REAL or BOOL", [THREE]),
    (2, "must be (TABLE, INT), not (TABLE, REAL)", [TABLE, X, node(Op.LOOKUP, 0, 1)]),
    (1, "must be (TABLE, INT), not (TABLE)", [TABLE, node(Op.LOOKUP, 0)]),
    (
        3,
        "table's 1 axes",
        [TABLE, THREE, node(Op.LOOKUP, 0, 1), node(Op.LOOKUP, 0, 1, 1), node(Op.ADD, 2, 3)],
    ),
    (1, "no output needs", [X, node(Op.SIN, 0), node(Op.COS, 0)]),
    (5, "must be (INT, INT, REAL, REAL, BOOL)", [*BODY, node(Op.LOOP, 2, 1, 0, 4, 4), LOOP[-1]]),
    (5, "must be (INT, INT, REAL, REAL), not (INT, INT)", [*BODY, node(Op.LOOP, 2, 1), LOOP[-1]]),
    (5, "begin with its counter", [*BODY, node(Op.LOOP, 1, 1, 0, 4), LOOP[-1]]),
    (1, "must be a counter", [THREE, node(Op.CARRIED, 0, value=0)]),
    (7, "only one loop", [*LOOP, node(Op.LOOP, 2, 1, 6, 4), node(Op.RESULT, 7, value=0)]),
    (7, "a number of its own", [*LOOP, BODY[2], node(Op.LOOP, 7, 1, 6, 6), node(Op.RESULT, 8, value=0)]),
    (5, "must not depend", [*BODY, node(Op.LOOP, 2, 2, 0, 4), LOOP[-1]]),
    (5, "must not depend", [*BODY, node(Op.LOOP, 2, 1, 3, 4), LOOP[-1]]),
    (6, "no such slot", [*LOOP[:-1], node(Op.RESULT, 5, value=1)]),
    (3, "no such slot", [*BODY[:3], node(Op.CARRIED, 2, value=1), *LOOP[4:]]),
    (7, "escapes from the loop of counter %2", [*LOOP, node(Op.ADD, 4, 6)]),
    (8, "escapes", [*LOOP, SECOND_COUNTER, node(Op.LOOP, 7, 1, 6, 4), node(Op.RESULT, 8, value=0)]),
]
BROKEN_IN_MIXED_PRECISION = [
    (2, "must be (REAL, REAL), not (DOUBLE, REAL)", [WIDE, constant(1), node(Op.ADD, 0, 1)]),
    (2, "must be (DOUBLE, DOUBLE), not (DOUBLE, REAL)", [WIDE, constant(1), node(Op.LT, 0, 1)]),
    (1, "must be (DOUBLE), not (REAL)", [X, node(Op.CONVERT, 0)]),
    (0, "an output must be REAL or BOOL", [WIDE]),
    (6, "that of the slot", [*LOOP[:-1], LOOP[-1]._replace(kind=Kind.DOUBLE), node(Op.CONVERT, 6)]),
    (1, "must be removed", [X, node(Op.CUSTOM_DERIVATIVE, 0, 0, value=RULE)]),
]


@pytest.mark.parametrize(
    ("phase", "culprit", "message", "nodes"),
    [(Phase.SOURCE, *case) for case in BROKEN] + [(Phase.MIXED, *case) for case in BROKEN_IN_MIXED_PRECISION],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule_rejects_a_program_that_breaks_it(phase, culprit, message, nodes):
    with pytest.raises(InvalidProgram, match=f"after a pass: %{culprit} = .*{re.escape(message)}"):
        verify(program(nodes), phase, "a pass")


def test_an_output_must_be_a_node():
    with pytest.raises(InvalidProgram, match="each output must be a node"):
        verify(program([X], (1,)))


def test_each_phase_allows_what_it_needs():
    verify(program(LOOP))
    verify(program([X, node(Op.CUSTOM_DERIVATIVE, 0, 0, value=RULE)]))
    verify(program([WIDE, node(Op.CONVERT, 0)]), Phase.MIXED)
    verify(program([WIDE]), Phase.HOISTED)
    verify(program([SECOND_COUNTER]), Phase.HOST_CHECKS)


def test_a_broken_pass_is_caught_and_named(monkeypatch):
    def forgets_an_input(program):
        return dataclasses.replace(program, n_inputs=1)

    monkeypatch.setattr(optimize, "apply_identities", forgets_an_input)
    with pytest.raises(InvalidProgram, match=r"after forgets_an_input: %\d = input 1: .* only 1 inputs"):
        alkajit.lambdify([x, y], x * y, device="cpu")(np.ones(3), np.ones(3))


def test_the_frontend_the_passes_hoisted_parts_and_expansions_are_all_observed(monkeypatch):
    producers = set()
    monkeypatch.setattr(checkpoints, "observers", [verify, lambda _, __, name: producers.add(name)])
    optimize.expand.expansion.cache_clear()
    alkajit.lambdify([x, y], sp.besselj(0, x) * sp.exp(y), device="cpu")(np.ones(3, np.float32), 2.0)
    expected = {"the frontend", "reassociate", "in_mixed_precision", "hoisting (the rest)", "bessel_low.j0"}
    assert producers >= expected

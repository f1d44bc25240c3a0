"""A loop keeps only the slots that an output needs."""

import numpy as np

from alkajit.ir import Term
from alkajit.ir.loops import LoopBuilder, loops_of
from alkajit.ir.verify import verify
from alkajit.optimize.loops.dead_slots import remove_dead_slots
from tests.support.programs import run, traced


def test_a_slot_stays_if_a_result_or_the_condition_depends_on_it(device):
    def function(a):
        loop = LoopBuilder(Term(a.builder, a.builder.counter()))
        dead, step, total, count = (loop.carry(initial) for initial in (a, a, 0, 0))
        results = loop.finish(100, [dead * total, step * 2, total + step, count + 1], condition=count < 3)
        return [results[2]]

    program = remove_dead_slots(traced(function))
    verify(program)
    assert [len(loop.slots) for loop in loops_of(program).values()] == [3]
    np.testing.assert_array_equal(run(program, np.array([1.0, 3.0]), device=device)[0], [15, 45])

"""Builds programs directly in IR, and runs them."""

from alkajit.dispatch.dispatcher import Dispatcher
from alkajit.egraph.speed import Speed
from alkajit.ir import Builder, Term
from alkajit.ir.loops import LoopBuilder
from alkajit.ir.routine import Routine
from alkajit.planning.specialization import specializer
from alkajit.runtime.options import read_device


def traced(function):
    """The differentiable program of a function from terms to a list of terms."""
    builder, count = Builder(), function.__code__.co_argcount
    outputs = function(*(Term(builder, builder.input(number)) for number in range(count)))
    return builder.finish_differentiable([output.position for output in outputs], count)


def new_loop(beside):
    return LoopBuilder(Term(beside.builder, beside.builder.counter()))


def run(program, *values, device="cpu", math="safe"):
    """Optimise and compile a program as any call does, and return its outputs."""
    names, routine = [f"x{number}" for number in range(len(values))], Routine.plain(program)
    specialization = specializer(lambda _: routine, math, Speed())
    return Dispatcher(specialization, names, read_device(device), None).run(values)

"""Rolls a long run of terms that differ only in their constants into a loop over tables of those constants.

The operations and their order stay the same, so strict math does it too. Only the code gets shorter.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from alkajit.ir import Builder, Constant, Kind, Op, Program, Term
from alkajit.ir.loops import LoopBuilder
from .rewriting import rewrite

_SHORTEST_RUN = 512  # a shorter one compiles quickly enough, and gains from knowing its constants
_LARGEST_TERM = 64  # nodes
_MOST_USES = 4  # a value with more stays outside the loop, and is computed once


class _Form(NamedTuple):
    """A node as a small tree, over constants and over values that the loop takes from outside."""

    shape: int  # equal for trees that differ only in their constants
    constants: tuple[Constant, ...] = ()
    operands: tuple[int, ...] = ()  # in the order of `constants`
    size: int = 1


class _Run(NamedTuple):
    before: int  # the sum so far
    terms: list[int]


def reroll_sums(program: Program) -> Program:
    chains = list(_long_chains(program))
    if not chains:
        return program
    forms, runs = _forms(program), {}
    for before, links in chains:
        for _, group in itertools.groupby(links, lambda link: forms[link[1]].shape):
            sums, terms = zip(*group, strict=True)
            if len(terms) >= _SHORTEST_RUN:
                runs[sums[-1]] = _Run(before, list(terms))
            before = sums[-1]
    numbers = program.unused_counters()

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if (run := runs.get(position)) is None:
            return None
        counter = builder.counter(next(numbers))
        columns = zip(*(forms[term].constants for term in run.terms), strict=True)
        constants = (
            builder.constant(column[0])
            if len(set(column)) == 1
            else builder.structure(Op.LOOKUP, [builder.constants(column), counter])
            for column in columns
        )
        term = Term(builder, _rebuild(program, forms, run.terms[0], constants, builder, moved))
        loop = LoopBuilder(Term(builder, counter))
        (total,) = loop.finish(len(run.terms), [loop.carry(Term(builder, moved[run.before])) + term])
        return total.position

    return rewrite(program, rule) if runs else program


def _long_chains(program: Program) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """For each ((a + b) + c) + ...: a, and then each partial sum with its last term."""
    uses = program.use_counts()
    chains: dict[int, tuple[int, list[tuple[int, int]]]] = {}  # by the last sum
    for position, node in enumerate(program.nodes):
        if node.op is Op.ADD:
            lengths = [len(chains[arg][1]) if arg in chains and uses[arg] == 1 else 0 for arg in node.args]
            so_far, term = node.args if lengths[0] >= lengths[1] else node.args[::-1]
            chains[position] = chains.pop(so_far) if max(lengths) else (so_far, [])
            chains[position][1].append((position, term))
    return (chain for chain in chains.values() if len(chain[1]) >= _SHORTEST_RUN)


def _forms(program: Program) -> list[_Form]:
    uses = program.use_counts()
    shapes: dict[object, int] = {Op.CONST: 0}
    forms: list[_Form] = []
    for position, node in enumerate(program.nodes):
        size = 1 + sum(forms[arg].size for arg in node.args)
        if node.constant is not None and node.kind is Kind.REAL:
            forms.append(_Form(0, (node.constant,)))
        elif node.op.spec.is_function and uses[position] <= _MOST_USES and size <= _LARGEST_TERM:
            args = (
                sorted(node.args, key=lambda arg: forms[arg].shape) if node.op.spec.commutative else node.args
            )
            shape = shapes.setdefault((node.op, *(forms[arg].shape for arg in args)), len(shapes))
            forms.append(_Form(shape, sum((forms[arg].constants for arg in args), ()), tuple(args), size))
        else:
            forms.append(_Form(shapes.setdefault(position, len(shapes))))
    return forms


def _rebuild(
    program: Program,
    forms: Sequence[_Form],
    term: int,
    constants: Iterator[int],
    builder: Builder,
    moved: Sequence[int],
) -> int:
    """The term's tree, with these in place of its constants."""
    pending, values = [(term, False)], list[int]()
    while pending:
        position, has_operands = pending.pop()
        form = forms[position]
        if has_operands:
            count = len(form.operands)
            values[-count:] = [builder.apply(program.nodes[position].op, *values[-count:])]
        elif form.operands:
            pending += [(position, True), *((operand, False) for operand in reversed(form.operands))]
        else:
            values.append(next(constants) if form.constants else moved[position])
    return values[0]

"""Loop rerolling: turns code that repeats but for its constants into a loop over tables of those constants.

Each value is computed by the same operations as before, so no bit changes. The optimiser rerolls only very
long sums, which spares its other passes their terms. `codegen/rerolling/` does the rest, for a target.
"""

import itertools
import operator
from typing import TYPE_CHECKING

from alkajit.ir import Op, Program
from alkajit.support import lazy
from .chains import sum_chains

if TYPE_CHECKING:
    from . import loops, shapes
else:
    loops = lazy.module(".loops", __package__)
    shapes = lazy.module(".shapes", __package__)

_MIN_RUN = 512  # terms. A shorter sum gains from the optimiser's knowing its constants.


def reroll_sums(program: Program) -> Program:
    if len(program.positions(Op.ADD)) < _MIN_RUN or not (chains := sum_chains(program, _MIN_RUN)):
        return program
    reader, runs = shapes.StepReader(program), []
    for chain in chains:
        links = [[link] for link in chain]
        pairs = (links[end - 2 : end] for end in range(2, len(links) + 1, _MIN_RUN // 2))
        samples = [[*reader.read(pair, pair)][-1].shape for pair in pairs]
        if not any(a and a is b for a, b in itertools.pairwise(samples)):  # a run would hold two of them
            continue
        for shape, group in itertools.groupby(reader.read(links, links), operator.attrgetter("shape")):
            if shape and len(alike := list(group)) >= _MIN_RUN:
                runs.append(loops.Run(alike))
    return loops.with_loops(program, runs)

"""Work for a GPU that is written down rather than queued, to become part of a graph."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...codegen.frame import FramePacker
from ..target import Launch
from . import captures
from .gpu import Gpu
from .memory import Memory
from .module import Module, Step
from .pool import Block
from .target import GpuTarget


@dataclass
class Plan:
    """Its steps are right for as long as it is kept."""

    gpu: Gpu
    steps: list[Step] = field(default_factory=list)
    scratch: list[Block] = field(default_factory=list)
    reads: list[Memory] = field(default_factory=list)
    writes: list[Memory] = field(default_factory=list)


@contextlib.contextmanager
def planning(gpu: Gpu) -> Iterator[Plan]:
    """This thread's allocations, copies and `ordered` go into it, as do a `PlanningTarget`'s launches."""
    before = captures.here.plan
    captures.here.plan = plan = Plan(gpu)
    try:
        with gpu.despite_captures():
            yield plan
    finally:
        captures.here.plan = before


class PlanningTarget(GpuTarget):
    def _bind(
        self, module: Module, packer: FramePacker, sources: Sequence[int], blocks: int, threads: int
    ) -> Launch:
        return self._bind_step(module, packer, sources, blocks, threads, _write_down)


def _write_down(step: Step, stream: int) -> None:
    assert captures.here.plan
    captures.here.plan.steps.append(step)

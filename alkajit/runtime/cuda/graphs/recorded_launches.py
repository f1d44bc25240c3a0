"""Work for a GPU that is written down rather than queued, to become part of a graph."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from alkajit.codegen.abi import ArgumentPacker
from alkajit.runtime.cuda import capture_state
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.memory.ordering import Memory
from alkajit.runtime.cuda.module import Module, Step
from alkajit.runtime.cuda.pool import Block
from alkajit.runtime.cuda.target import GpuTarget
from alkajit.runtime.target import Launch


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
    before = capture_state.here.recording
    capture_state.here.recording = recording = Plan(gpu)
    try:
        with gpu.relaxed_capture_mode():
            yield recording
    finally:
        capture_state.here.recording = before


class PlanningTarget(GpuTarget):
    def _bind(
        self, module: Module, packer: ArgumentPacker, sources: Sequence[int], blocks: int, threads: int
    ) -> Launch:
        return self._bind_step(module, packer, sources, blocks, threads, _write_down)


def _write_down(step: Step, stream: int) -> None:
    assert capture_state.here.recording
    capture_state.here.recording.steps.append(step)

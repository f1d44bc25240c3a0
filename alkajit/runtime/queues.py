"""Where a call's work goes: onto a stream, or into a recording for a graph."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Recording:
    """A list of launches that are saved for a CUDA graph instead of being run, and the memory they use.

    It is passed wherever a stream would be. The launches stay valid for as long as it is kept.
    """

    stream: int  # on which other libraries allocate the results
    steps: list[Any] = field(default_factory=list)
    scratch: list[object] = field(default_factory=list)
    reads: list[Any] = field(default_factory=list)
    writes: list[Any] = field(default_factory=list)

    @property
    def memories(self) -> list[Any]:
        return self.reads + self.writes


Queue = int | Recording  # an integer is a stream's handle, which the CPU ignores


def stream_of(queue: Queue) -> int:
    return queue if isinstance(queue, int) else queue.stream

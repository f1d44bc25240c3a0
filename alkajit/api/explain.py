"""What `CompiledFunction.explain` returns."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from alkajit.codegen.gpu import elementwise, floor, kernels
from alkajit.codegen.gpu.architectures import Card, typical_card
from alkajit.codegen.gpu.obstacles import KernelFacts, find_obstacles
from alkajit.codegen.ptx import nvptx, ptxas
from alkajit.codegen.results import element_dtype
from alkajit.dispatch.call import Call, launch_arg
from alkajit.dispatch.dispatcher import Dispatcher
from alkajit.ir import Op, Program
from alkajit.ir.routine import Result
from alkajit.planning.binding.executable import regime_for
from alkajit.planning.signature import describe_elementwise
from alkajit.runtime.cache.parts import compile_parts
from alkajit.runtime.cuda import driver, tiles
from alkajit.support.compile_status import compile_status
from .display.html import report_html

_FUSED = (Op.MULADD, Op.FMA)
_FREE = (Op.NEG, Op.NOT, Op.CARRIED, Op.RESULT)


class Report:
    """What the optimiser made of a call, and the GPU kernel that it would run. Print it for a summary."""

    def __init__(self, dispatcher: Dispatcher, values: Sequence[Any], capability: int) -> None:
        values = Call(dispatcher.names, values, (), None, None).values
        plan, args = dispatcher.plan(values), list(map(launch_arg, values))
        plan.run_host_checks(args)
        self._programs = programs = plan.for_regime(regime_for(plan, args))[0]
        self._written = plan.specialization.routine.program
        self._program = programs.main.program
        self._math = plan.specialization.math
        self._capability = capability
        self._points = plan.points
        operands, results = programs.operands_of(programs.main), plan.specialization.routine.results
        signature, _ = describe_elementwise(operands, plan.shape, results, plan.dtype, tiles.arrange)
        self._signature = signature.for_parameters(nvptx.MAX_PARAMETER)
        # An array that is broadcast comes from the cache.
        views = (operand.view for operand in operands)
        self._loaded = [view.dtype.itemsize for view in views if view and view.points >= plan.points]

    @property
    def ptx(self) -> str:
        """The PTX of the kernel that runs on every point."""
        return self._code.ptx

    @property
    def llvm_ir(self) -> str:
        """The LLVM IR of that kernel, linked and optimised."""
        return self._code.llvm_ir

    @property
    def counts_before(self) -> dict[str, int]:
        """Operation counts per point, as written. Equal subexpressions and loop bodies count once."""
        return _counts(self._written)

    @property
    def counts_after(self) -> dict[str, int]:
        """Operation counts per point, after optimising. A fused multiply-add is a `mul` and an `add`."""
        return _counts(self._program)

    @property
    def operations_before(self) -> int:
        return sum(self.counts_before.values())

    @property
    def operations_after(self) -> int:
        return sum(self.counts_after.values())

    @property
    def bytes_per_point(self) -> int:
        """The bytes that each point reads from memory and writes to it."""

        def nbytes(result: Result) -> int:
            return result.entries * element_dtype(result, self._signature.dtype).itemsize

        return sum(self._loaded) + sum(map(nbytes, self._signature.results))

    @property
    def registers(self) -> int | None:
        """The registers that each thread uses. None without `ptxas`."""
        return self._resources and self._resources.registers

    @property
    def local_bytes(self) -> int | None:
        """The bytes of local memory that each thread uses, as for spills. None without `ptxas`."""
        return self._resources and self._resources.local_bytes

    @property
    def memory_seconds(self) -> float:
        """The time that the kernel's bytes take at the GPU's copy rate."""
        return self._points * self._floor.memory

    @property
    def arithmetic_seconds(self) -> float:
        """The time that its arithmetic takes at the GPU's peak rate."""
        return self._points * self._floor.arithmetic

    @property
    def floor_seconds(self) -> float:
        """The larger of those two: about the least time in which any kernel could do this work."""
        return max(self.memory_seconds, self.arithmetic_seconds)

    @property
    def bound(self) -> str:
        """What is likely to set the kernel's time: "memory", "arithmetic" or "registers"."""
        times = self._floor._asdict() | {"registers": self._facts.spill_seconds}
        return max(times, key=times.__getitem__)

    @property
    def obstacles(self) -> list[str]:
        """What is likely to keep the kernel from its floor, in a sentence for each cause."""
        return list(find_obstacles(self._facts))

    def __repr__(self) -> str:
        (name, old, new), *rows = self._table()
        lines = [
            f"{name:<16}{old:>12}{new:>12}",
            *(f"  {name:<14}{old:>12}{new:>12}" for name, old, new in rows),
        ]
        return "\n".join([self._title(), *lines, *self._notes()])

    def _repr_html_(self) -> str:
        return report_html(self._title(), self._table(), self._notes(), self.ptx)

    def _title(self) -> str:
        return f'sm_{self._capability}, {self._signature.dtype}, math="{self._math}"'

    def _table(self) -> list[tuple[str, str, str]]:
        before, after = self.counts_before, self.counts_after
        rows = [(name, before.get(name, 0), after.get(name, 0)) for name in before | after]
        rows.append(("all", self.operations_before, self.operations_after))
        head = "For each point", "as written", "optimised"
        return [head, *((name, f"{old:,}", f"{new:,}") for name, old, new in rows)]

    def _notes(self) -> list[str]:
        programs = self._programs
        lines = [f"Fused multiply-adds: {sum(node.op in _FUSED for node in self._program.nodes):,}"]
        if self._written.counters:
            lines.append("The body of a loop counts once, and a table as one number.")
        for prologue in filter(None, [programs.on_host, *programs.on_target]):
            program = prologue.hashed.program
            place = f"in an earlier kernel of shape {prologue.shape}" if prologue.shape else "on the host"
            lines.append(
                f"Once for each call, {place}: {sum(_counts(program).values()):,} operation(s) "
                f"for {len(program.outputs):,} value(s)"
            )
        lines.append(
            f"Points in each thread: {elementwise.thread_shape(self._program, self._signature).points}"
        )
        lines.append(f"Bytes for each point: {self.bytes_per_point:,}")
        if self._resources:
            lines.append(f"Registers: {self.registers}, and {self.local_bytes:,} bytes of local memory")
        least, memory, arithmetic = map(
            _microseconds, (self.floor_seconds, self.memory_seconds, self.arithmetic_seconds)
        )
        lines.append(
            f"Floor for {self._points:,} point(s) on {self._card.name}: {least} microseconds "
            f"(memory {memory}, arithmetic {arithmetic})"
        )
        lines.append(f"Likely bound by: {self.bound}")
        found = self.obstacles
        return [*lines, "What keeps it from the floor:" + ("" if found else " nothing known"), *found]

    @functools.cached_property
    def _facts(self) -> KernelFacts:
        kernel = self._program, self._signature, self._code, self._resources
        return KernelFacts(*kernel, self._capability, self._card, self._floor, self._points)

    @functools.cached_property
    def _card(self) -> Card:
        """This machine's GPU of the report's architecture, or else a typical one."""
        for device in driver.devices() if self._capability in driver.usable_capabilities() else ():
            rates = driver.clock_rate_and_bandwidth(device)
            if device.capability == self._capability and all(rates):
                return Card(device.name, device.multiprocessors, *rates)
        return typical_card(self._capability)

    @functools.cached_property
    def _floor(self) -> floor.Floor:
        dtype = self._signature.dtype
        return floor.floor_of(self._program, dtype, self.bytes_per_point, self._capability, self._card)

    @functools.cached_property
    def _code(self) -> nvptx.Compiled:
        with compile_status("generating code for the GPU"):
            kernel = elementwise.map_kernel(self._program, self._signature, self._capability)
            return kernels.compile_kernel(kernel, self._capability, keep_llvm_ir=True, run=compile_parts)

    @functools.cached_property
    def _resources(self) -> ptxas.Resources | None:
        code = self._code
        with compile_status("assembling code for the GPU"):
            if not code.has_parts:
                return ptxas.resources(code.ptx, self._capability)
            if not (assembler := ptxas.assembler(self._capability)):
                return None
            jobs = (ptxas.Assembly(part.ptx, assembler) for part in code.parts)
            return ptxas.resources_of_parts(compile_parts(jobs))


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}" if seconds >= 1e-5 else f"{seconds * 1e6:.2g}"


def _counts(program: Program) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for node in program.nodes:
        if node.args and node.op not in _FREE:
            counts.update(("mul", "add") if node.op in _FUSED else (node.op.name.lower(),))
    return dict(counts.most_common())

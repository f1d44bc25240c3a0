"""Caches the optimiser's results, so that a cached kernel is found without optimising again."""

import hashlib

from alkajit.ir import Program
from alkajit.ir.encoding import decode, encode
from alkajit.ir.routine import Routine
from alkajit.optimize import OptimizeOptions, Search, optimize, with_complex_values_regrouped
from alkajit.support import collector, fenv
from alkajit.support.compile_status import compile_status
from . import cached

# A shorter program without loops seldom takes over 20 ms to optimise. Storing it would add an eighth to that.
MIN_CACHED_NODES = 1200


class HashedProgram:
    """A program, and the digest that stands for it in cache keys. It compares and hashes by identity."""

    __slots__ = ("_digest", "program")

    def __init__(self, program: Program, encoded: bytes | None = None) -> None:
        self.program = program
        self._digest = _digest_of(encoded) if encoded else ""

    @property
    def digest(self) -> str:
        """The digest, which is computed when it is first needed."""
        if not self._digest:
            self._digest = _digest_of(encode(self.program))
        return self._digest


def optimized(
    written: HashedProgram, options: OptimizeOptions, search: Search, routine: Routine | None = None
) -> HashedProgram:
    """Optimise a program. Given its routine, regroup the complex values first."""
    program = written.program

    def run() -> Program:
        return optimize(
            with_complex_values_regrouped(routine, options) if routine else program, options, search
        )

    if len(program.nodes) < MIN_CACHED_NODES and not program.counters and search.effort < 2:
        with fenv.kept():
            return HashedProgram(run())

    @collector.pausing
    def build() -> tuple[HashedProgram, bytes]:
        with compile_status("optimising the expression"):
            encoded = encode(result := run())
        return HashedProgram(result, encoded), encoded

    source = _digest_of(routine.complex_source.encoded()) if routine and routine.complex_source else ""
    key = "optimized", written.digest + source, options, search.effort
    return cached(key, build, lambda data: HashedProgram(decode(data), data))


def _digest_of(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()

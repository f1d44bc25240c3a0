"""Caches the optimiser's results, so that a cached kernel is found without optimising again."""

import hashlib
from typing import NamedTuple

from alkajit.ir import Program
from alkajit.ir.encoding import decode, encode
from alkajit.optimize import OptimizeOptions, Search, optimize
from alkajit.support.compile_status import compile_status
from . import cached


class HashedProgram(NamedTuple):
    """A program, and the digest that stands for it in cache keys."""

    program: Program
    digest: str

    @classmethod
    def of(cls, program: Program, encoded: bytes | None = None) -> "HashedProgram":
        return cls(program, hashlib.sha256(encoded or encode(program)).hexdigest())


def optimized(written: HashedProgram, options: OptimizeOptions, search: Search) -> HashedProgram:
    def build() -> tuple[HashedProgram, bytes]:
        with compile_status("optimising the expression"):
            encoded = encode(program := optimize(written.program, options, search))
        return HashedProgram.of(program, encoded), encoded

    key = "optimized", written.digest, options, search.effort
    return cached(key, build, lambda data: HashedProgram.of(decode(data), data))

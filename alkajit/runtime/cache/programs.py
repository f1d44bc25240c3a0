"""The optimiser's results, kept so that a hit need not run it."""

import hashlib
from typing import NamedTuple

from alkajit.ir import Program
from alkajit.ir.encoding import decode, encode
from alkajit.optimize import Search, Setting, optimize
from alkajit.support.compile_status import activity
from . import cached


class Keyed(NamedTuple):
    """A program, and what stands for it in keys."""

    program: Program
    digest: str

    @classmethod
    def of(cls, program: Program, encoded: bytes | None = None) -> "Keyed":
        return cls(program, hashlib.sha256(encoded or encode(program)).hexdigest())


def optimized(written: Keyed, setting: Setting, search: Search) -> Keyed:
    def build() -> tuple[Keyed, bytes]:
        with activity("optimising the expression"):
            encoded = encode(program := optimize(written.program, setting, search))
        return Keyed.of(program, encoded), encoded

    key = "optimized", written.digest, setting, search.effort
    return cached(key, build, lambda data: Keyed.of(decode(data), data))

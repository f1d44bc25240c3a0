"""The optimiser's results, kept so that a hit need not run it."""

import hashlib
import marshal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir import Program
from ...ir.encoding import decode, encode
from ...optimize import optimize
from . import cached


class Keyed(NamedTuple):
    """A program, and what stands for it in keys."""

    program: Program
    digest: str

    @classmethod
    def of(cls, program: Program, encoded: bytes | None = None) -> "Keyed":
        return cls(program, hashlib.sha256(encoded or encode(program)).hexdigest())


def cached_programs(key: tuple[object, ...], make: Callable[[], Sequence[Program]]) -> list[Keyed]:
    def build() -> tuple[list[Keyed], bytes]:
        programs = make()
        encoded = list(map(encode, programs))
        return list(map(Keyed.of, programs, encoded)), marshal.dumps(encoded)

    return cached(key, build, lambda data: [Keyed.of(decode(part), part) for part in marshal.loads(data)])


def optimized(program: Program, math: str) -> Keyed:
    key = "optimized", Keyed.of(program).digest, math
    return cached_programs(key, lambda: [optimize(program, math)])[0]

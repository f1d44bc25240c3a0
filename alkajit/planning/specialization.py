"""A function as it is for one set of complex arguments, and what has been compiled of it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from alkajit.codegen.reduction import Channels
from alkajit.ir.routine import Routine
from alkajit.optimize import Search
from alkajit.runtime.cache import get_or_create
from alkajit.runtime.cache.programs import HashedProgram

T = TypeVar("T")


class Specialization:
    """It holds its programs and kernels itself, since the caches may drop them."""

    def __init__(self, routine: Routine, math: str, search: Search) -> None:
        self.routine = routine
        self.math = math
        self.search = search
        self.written = HashedProgram.of(routine.program)
        self._made: dict[object, Any] = {}

    @functools.cached_property
    def channels(self) -> Channels:
        """As the program was written, so that all its optimised forms give states of one shape."""
        return Channels.of(self.routine.program, self.routine.results)

    def made(self, key: object, make: Callable[[], T]) -> T:
        product: T = get_or_create(self._made, key, make)
        return product

    def derived(self, function: Callable[..., T], hashed: HashedProgram, *rest: Any) -> T:
        """`function(keyed.program, *rest)`, once for all shapes of a call, which mostly need the same."""
        return self.made((function, hashed.digest, *rest), lambda: function(hashed.program, *rest))

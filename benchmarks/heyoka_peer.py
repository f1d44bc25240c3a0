"""heyoka, a peer that compiles vector code with LLVM and SLEEF's elementary functions."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy as sp

from .peers import Call, core_count, require_real
from .workloads import Workload

_BATCH_BYTES = 64  # one register of AVX-512
_HIGHEST_MULTIPLIED_POWER = 32


def _translate(w: Workload, leaves: list[Any], dtype: type) -> list[Any]:
    """Build the expressions of heyoka's nodes. Its own `from_sympy` would call `pow` for every power."""
    import heyoka

    known = dict(zip(w.args, leaves, strict=True))

    def build(e: sp.Expr, args: list[Any]) -> Any:
        if not args:
            return heyoka.expression(dtype(e))
        if e.is_Add or e.is_Mul:
            return heyoka.sum(args) if e.is_Add else heyoka.prod(args)
        if not e.is_Pow:
            return getattr(heyoka, type(e).__name__)(*args)
        if not (e.exp.is_Rational and e.exp.q <= 2 and abs(e.exp.p) <= _HIGHEST_MULTIPLIED_POWER):
            return args[0] ** args[1]
        power = heyoka.prod([args[0] if e.exp.q == 1 else heyoka.sqrt(args[0])] * abs(e.exp.p))
        return power if e.exp.p > 0 else dtype(1) / power

    for e in w.subexpressions():
        if e not in known:
            known[e] = build(e, [known[operand] for operand in e.args])
    return [known[e] for e in w.exprs]


def heyoka_cfunc(w: Workload, inputs: list[Any], fast_math: bool = False) -> Call:
    """heyoka's compiled function, on 512-bit vectors. It takes the scalars for each point. Real only."""
    import heyoka

    require_real(w)
    heyoka.set_nthreads(core_count())
    heyoka.llvm_state.set_diskcache_enabled(False)
    dtype, count = inputs[0].dtype, len(w.arrays)
    columns = [heyoka.expression(f"x{i}") for i in range(count)]
    leaves = [*columns, *(heyoka.par[i] for i in range(len(w.scalars)))]
    f = heyoka.cfunc(
        _translate(w, leaves, dtype.type),
        columns,
        fp_type=float if dtype == np.float64 else dtype.type,
        force_avx512=True,
        batch_size=_BATCH_BYTES // dtype.itemsize,
        fast_math=fast_math,
    )
    rows = np.stack(np.broadcast_arrays(*inputs), dtype=dtype)
    options = {"pars": rows[count:]} if w.scalars else {}
    return lambda: f(rows[:count], **options)


def heyoka_fast_math(w: Workload, inputs: list[Any]) -> Call:
    """heyoka with LLVM's fast-math flags. Unlike the other contenders, it assumes that values are finite."""
    return heyoka_cfunc(w, inputs, fast_math=True)

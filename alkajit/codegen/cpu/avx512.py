"""An inline lowering built on an approximate instruction of AVX-512."""

from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.writer import Type, Value
from .registers import by_register

REGISTER_BYTES = 64
# (1/sqrt(1 - e) - 1) / e for |e| < 2**-13. The second coefficient also stands in for the fourth.
_RSQRT_SERIES = 1 / 2, 3 / 8 + 0.23 * 2**-26, 5 / 16


def rsqrt(x: Number) -> Number:
    """Compute 1/sqrt(x) to about 1 ulp, by refining an estimate. A root and a division take longer."""
    writer, width, is_single = x.writer, REGISTER_BYTES // x.type.element_bytes, x.type.element == "float"
    name, all_lanes = (
        f"llvm.x86.avx512.rsqrt14.{'ps' if is_single else 'pd'}.512",
        Type(f"i{width}").constant(-1),
    )

    def estimate(operands: list[Value]) -> Value:
        return writer.call(operands[0].type, name, [*operands, *operands, all_lanes])

    seeds = by_register(writer, estimate, [writer.with_lanes(x.value, x.type.lanes or width)], width)
    seed = x.of(writer.with_lanes(seeds, x.type.lanes))
    root = x * seed  # NaN where the seed is 0 or infinite, and so exact
    error = (-root).fma(seed, 1)
    if is_single:
        refined = (seed * 0.5).fma(error, seed)
    else:
        refined = error.polynomial(_RSQRT_SERIES).fma(seed * error, seed)
    return seed.where(root.compare("ord", root), refined)

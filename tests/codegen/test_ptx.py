"""PTX generation, which needs no GPU."""

import re

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen.abi import (
    ArrayType,
    Moves,
    Pairing,
    ReductionStrategy,
    ReductionType,
    Signature,
    Spacing,
)
from alkajit.codegen.elements import ELEMENT_DTYPES
from alkajit.codegen.gpu import elementwise, kernels, pairs, reductions
from alkajit.codegen.llvm import toolchain
from alkajit.codegen.llvm.values import Type
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx import libdevice, nvptx
from alkajit.codegen.reduction import DistinctOutputs, ReductionJob
from alkajit.frontend.formula import Formula
from alkajit.frontend.functions.table import ELEMENTARY
from alkajit.ir import Op
from tests.support import x, y, z
from tests.support.functions import call_of


@pytest.fixture(scope="module")
def libdevice_text():
    with toolchain.compiling():
        return str(llvm.parse_bitcode(libdevice._slice(libdevice.locate())))


@pytest.mark.parametrize("arch", nvptx.ARCHITECTURES)
def test_every_function_assembles_for_every_architecture(arch, dtype, assemble):
    ptx = alkajit.compile_cuda(
        [call_of(name)[1] for name in ELEMENTARY], [x, y, z], arch=arch, dtype=dtype
    ).ptx
    assert f".target {arch}\n" in ptx
    assert re.findall(r"\.(?:visible|extern|weak) .*", ptx) == [".visible .entry alkajit_eval("]
    assemble(ptx, arch)


@pytest.mark.parametrize("scalars", [1, 600])
def test_map_kernels_assemble_for_every_kind_of_operand(scalars, dtype, assemble):
    arrays = [
        ArrayType(element, spacing) for element in sorted(ELEMENT_DTYPES, key=str) for spacing in Spacing
    ]
    symbols = sp.symbols(f"p:{len(arrays) + scalars}")
    routine = Formula(symbols, sp.Add(*symbols)).lower()
    operands, outs = (*arrays, *[None] * scalars), (ArrayType(np.dtype(dtype), Spacing.ANY),)
    signature = Signature(np.dtype(dtype), 3, operands, routine.results, strided_results=outs)
    kernel = elementwise.map_kernel(routine.program, signature, 75)
    assemble(nvptx.compile_ptx(kernel, 75).ptx, "sm_75")


@pytest.mark.parametrize("rank", [1, 2])
def test_records_are_stored_through_shared_memory(rank, dtype, assemble):
    symbol, dtype = sp.Symbol("x"), np.dtype(dtype)
    routine = Formula([symbol], sp.Matrix([symbol + k for k in range(19)])).lower()
    operands, outs = (ArrayType(dtype, Spacing.NEXT),), (ArrayType(dtype, Spacing.ANY, 1),)
    signature = Signature(dtype, rank, operands, routine.results, strided_results=outs)
    ptx = nvptx.compile_ptx(elementwise.map_kernel(routine.program, signature, 75), 75).ptx
    assert ptx.count("st.shared") == 19
    assemble(ptx, "sm_75")


@pytest.mark.parametrize("arch", nvptx.ARCHITECTURES)
def test_the_largest_parameter_assembles(arch, assemble):
    writer = FunctionWriter("ptx_kernel void @kernel(ptr byval([4095 x i64]) align 8 %arguments)")
    assemble(nvptx.compile_ptx(writer, nvptx.ARCHITECTURES[arch]).ptx, arch)


def reduction_kernel(strategy, name="sum", arrays=2, spacing=Spacing.NEXT):
    symbols, dtype = sp.symbols(f"p:{arrays}"), np.dtype("float32")
    routine = Formula(symbols, sp.Add(*(symbol**2 for symbol in symbols))).lower()
    spec = ReductionJob(
        name, routine.program, DistinctOutputs.of(routine.program, routine.results), dtype, 4 * arrays
    )
    operands = () if strategy is ReductionStrategy.MERGE else (ArrayType(dtype, spacing),) * arrays
    pairing = (
        Pairing(1, False, (Moves.BY_ROW, Moves.BY_POSITION))
        if strategy is ReductionStrategy.ALL_PAIRS
        else None
    )
    signature = Signature(dtype, 2, operands, routine.results, ReductionType(name, strategy, 1, pairing))
    if pairing:
        return pairs.pairs_kernel(spec, signature)
    if strategy is ReductionStrategy.MERGE:
        return reductions.merge_kernel(spec, signature)
    return reductions.reduce_kernel(spec, signature, 75)


@pytest.mark.parametrize("capability", [nvptx.CAPABILITIES[0], nvptx.CAPABILITIES[-1]])
@pytest.mark.parametrize("strategy", ReductionStrategy)
def test_reductions_assemble_for_the_oldest_and_the_newest_architecture(strategy, capability, assemble):
    ptx = kernels.compile_kernel(reduction_kernel(strategy, "max"), capability).ptx
    assert ("griddepcontrol.wait" in ptx) == (capability >= 90)
    assemble(ptx, f"sm_{capability}")


@pytest.mark.parametrize(
    "strategy",
    [ReductionStrategy.ELEMENTWISE, ReductionStrategy.TILE_PER_BLOCK_FULL, ReductionStrategy.STRIDED_LOOP],
)
def test_a_branch_keeps_invariant_loads_behind_the_pdl_wait(strategy):
    """Without a branch, ptxas moves the loads of broadcast arrays ahead of the wait."""
    ptx = kernels.compile_kernel(reduction_kernel(strategy, arrays=33, spacing=Spacing.NONE), 90).ptx
    assert ptx.index("griddepcontrol.wait") < re.search(r"\bbra\b", ptx).start() < ptx.index("ld.global.nc")


def test_idle_threads_exit_without_entering_a_part(outline_everything, assemble):
    """A return may wait for the rest of the warp, which waits at a barrier for these threads to exit."""
    symbols, dtype = sp.symbols("p:20"), np.dtype("float32")
    routine = Formula(symbols, [2 * symbol for symbol in symbols]).lower()
    signature = Signature(dtype, 1, (ArrayType(dtype, Spacing.NEXT),) * len(symbols), routine.results)
    ptx = nvptx.compile_ptx(elementwise.map_kernel(routine.program, signature, 80), 80).ptx
    entry = re.search(r"(?s)\.entry.*?\n}", ptx)[0]
    assert "barrier.sync" in ptx
    assert re.search(r"(?s)@%p\d+ bra\s+(\S+);.*call.*\1:[^;]*ret;\s*(//.*)?}", entry)
    assemble(ptx, "sm_80")


@pytest.mark.parametrize("op", [op for op in Op if op.spec.libm_name], ids=lambda op: op.spec.libm_name)
def test_libdevice_takes_the_operands_that_it_is_given(op, libdevice_text):
    for type, end in ("double", ""), ("float", "f"):
        found = re.search(rf"define .*?(\w+) @__nv_{op.spec.libm_name}{end}\((.*?)\)", libdevice_text)
        types = [found[1], *(parameter.split()[0] for parameter in found[2].split(","))]
        assert types == [type] * (1 + len(op.spec.operands))


def test_libdevice_asks_for_no_unknown_setting(libdevice_text):
    """LLVM answers 0 for a setting that it was not given, which for square roots means an approximation."""
    assert set(re.findall(r'c"__CUDA_(\w+)', libdevice_text)) <= {"FTZ", "ARCH", "PREC_SQRT"}
    assert "nvvm-reflect-ftz" not in libdevice_text


def test_only_what_is_called_is_linked():
    assert ".func" not in alkajit.compile_cuda(sp.erf(x), [x]).ptx
    assert "pow" not in alkajit.compile_cuda(sp.tan(x), [x]).ptx


@pytest.mark.parametrize("expr", [sp.sqrt(x), call_of("hypot")[1], x / y], ids=str)
def test_float32_is_neither_approximate_nor_flushed(expr):
    ptx = alkajit.compile_cuda(expr, [x, y], dtype="float32").ptx
    assert re.search(r"(sqrt|div)\.rn\.f32", ptx)
    assert not re.search(r"\.approx|\.ftz|\.full", ptx)


def test_float32_constants_bring_in_no_float64():
    assert "f64" not in alkajit.compile_cuda(sp.sqrt(3) * sp.exp(x) + sp.pi / y, [x, y], dtype="float32").ptx


@pytest.mark.parametrize(("room", "moved"), [(9, 2), (1, 1)])
def test_wide_constants_go_into_the_constant_bank_while_it_has_room(room, moved, assemble, monkeypatch):
    monkeypatch.setattr(nvptx, "_CONSTANTS", room)
    ptx = alkajit.compile_cuda([0.1 * x + 0.3, 0.1 * y + 1.5], [x, y], arch="sm_90").ptx
    banked, immediate = (
        {np.uint64(int(bits, 16)).view(float) for bits in re.findall(rf"{prefix}([0-9A-F]{{16}})", ptx)}
        for prefix in ("0x", "0d")
    )
    assert (len(banked), sorted([*banked, *immediate])) == (moved, [0.1, 0.3, 1.5])
    assemble(ptx, "sm_90")


def test_strict_math_lets_nothing_fuse():
    ptx = alkajit.compile_cuda(x * y + 1, [x, y], math="strict").ptx
    assert re.findall(r"(\w+)(\.rn)?\.f64", ptx) == [("mul", ".rn"), ("add", ".rn")]
    assert "fma.rn.f64" in alkajit.compile_cuda(x * y + 1, [x, y]).ptx


def test_names_leave_no_trace():
    odd = sp.Symbol('α.b"\n.entry')
    assert alkajit.compile_cuda(sp.sin(odd), [odd]).ptx == alkajit.compile_cuda(sp.sin(x), [x]).ptx


@pytest.mark.parametrize("name", ["llvm.sin.f64", "llvm.pow.f64", "__nv_no_such_function"])
def test_a_call_that_would_end_the_process_is_caught_first(name):
    writer = FunctionWriter("ptx_kernel void @kernel()")
    writer.call(Type("double"), name, [Type("double").constant(1.0)])
    with pytest.raises(alkajit.CompileError, match=re.escape(name)):
        nvptx.compile_ptx(writer, 80)


@pytest.mark.parametrize(("device", "target"), [(75, 75), (88, 87), (90, 90), (101, 100), (130, 121)])
def test_an_unknown_device_gets_the_nearest_older_architecture(device, target):
    assert nvptx.nearest_capability(device) == target


def test_a_private_name_that_llvmlite_lacks_gives_its_fallback_or_names_the_version():
    assert toolchain._private("newpassmanagers.Gone._dispose", fallback=print) is print
    with pytest.raises(alkajit.CompileError, match=f"llvmlite {llvmlite.__version__} has no ffi.lib._gone"):
        toolchain._private("ffi.lib._gone")


@pytest.mark.parametrize(("softening", "flushes"), [(1e-3, True), (0, False), (-1e-3, False), (1e-37, False)])
def test_a_reciprocal_root_flushes_subnormals_only_if_there_can_be_none(softening, flushes):
    kernel = alkajit.compile_cuda(1 / sp.sqrt(x**2 + y**2 + softening), [x, y], dtype="float32")
    assert ("rsqrt.approx.ftz" in kernel.ptx) == flushes

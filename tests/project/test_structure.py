"""What imports what, what is public, and what `import alkajit` loads."""

import ast
import sys
from importlib.util import resolve_name

import numpy as np
import pytest

import alkajit
from alkajit import egraph
from tests.support import ROOT, run_python, x

# cuda.pathfinder only finds files, and needs no GPU.
OUTSIDE = {
    "SymPy": "sympy",
    "LLVM": "llvmlite",
    "CUDA": ("cuda.bindings", "cuda.core"),
    "`alkajit`": "alkajit",
}
# Each imports only from those before it.
LAYERS = [
    "errors",
    "support",
    "ir",
    "special",
    "autodiff",
    "frontend",
    "optimize",
    "codegen",
    "runtime",
    "egraph",
    "planning",
    "arrays",
    "dispatch",
    "integrations",
    "accuracy",
    "api",
    "_stored",
    "__init__",
    "cli",
    "__main__",
]
PUBLIC = {
    "alkajit": """
        AlkajitError ArgumentTypeError ArgumentValueError AxisError CaptureError CompileError DriverError
        ExportError LaunchError LibdeviceError NoTargetError OutOfMemoryError ParseError ShapeError
        TableIndexError UnboundSymbolError UnsupportedError
        CompiledFunction CudaCompiledFn DeviceArray Graph GraphCache GraphNode Report
        capture compile_cuda device_count egraph improve lambdify to_device""",
    "alkajit.egraph": "ASSOCIATIVITY EGraph Rule Stop",
    "CompiledFunction": """
        all any argmax argmin max mean min norm prod sum explain low_level_callable value_and_grad""",
    "CudaCompiledFn": "call_batch call_batch_on call_device_ptrs n_inputs n_outputs ptx",
    "DeviceArray": "copy device dtype item nbytes ndim numpy ptr shape size strides",
    "Graph": "clone kernel_count launch nodes stream update",
    "GraphCache": "clear get_or_create maxsize remove",
    "GraphNode": "update",
    "Report": """
        bound bytes_per_point counts_after counts_before llvm_ir local_bytes operations_after
        operations_before ptx registers""",
    "EGraph": "add class_count device equal extract rebuild row_count run union",
    "Rule": "lhs name rhs when",
}


def imports_of(path):
    """Those inside functions too, but not those for type checking."""
    package, pending = ".".join(path.relative_to(ROOT).parts[:-1]), [ast.parse(path.read_bytes())]
    while pending:
        if isinstance(node := pending.pop(), ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += node.orelse
        elif not isinstance(node, ast.expr):
            pending += ast.iter_child_nodes(node)


@pytest.fixture(scope="module")
def imports():
    paths = [*ROOT.glob("alkajit/**/*.py"), *ROOT.glob("libdevice_locator/*.py")]
    return {path.relative_to(ROOT).as_posix(): set(imports_of(path)) for path in paths}


def test_nothing_is_public_by_accident():
    f = alkajit.lambdify(x, x)
    with alkajit.capture() as graph:
        f(np.ones(1))
    # Instances show their attributes too.
    instances = f, graph, f.explain(1.0), alkajit.compile_cuda(x, [x]), alkajit.GraphCache(1)
    owners = {
        **{one.__name__: one for one in (alkajit, egraph, alkajit.DeviceArray, alkajit.GraphNode)},
        **{type(one).__name__: one for one in (*instances, egraph.EGraph("cpu"), egraph.Rule(x, x))},
    }
    found = {label: {name for name in dir(one) if name[0] != "_"} for label, one in owners.items()}
    assert found == {label: set(names.split()) for label, names in PUBLIC.items()}
    for package in (alkajit, egraph):
        assert all(hasattr(package, name) for name in package.__all__)
        assert not hasattr(package, "missing")


def test_modules_are_loaded_only_when_they_are_needed():
    code = """if True:
        import sys, alkajit
        print(*sys.modules)
        import sympy.abc
        alkajit.lambdify(sympy.abc.x, sympy.sin(sympy.abc.x), device="cpu")([1.0, 2.0])
        print(*sys.modules)"""
    imported, called = (set(line.split()) for line in run_python("-c", code).stdout.splitlines())
    ours = {name for name in imported if name.startswith(("alkajit.", "llvmlite", "cuda."))}
    assert ours == {
        f"alkajit.{name}" for name in ("support", "support.lazy", "support.locks", "egraph", "errors")
    }
    assert called.isdisjoint(
        f"alkajit.{name}" for name in ("accuracy", "egraph.engine", "api.capture", "cli")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_does_not_split_a_late_import():
    code = """if True:
        import os, signal, sys, threading, time, alkajit
        threading.Thread(target=lambda: alkajit.lambdify).start()
        while "alkajit.api.lambdify" not in sys.modules:
            time.sleep(0.001)
        if os.fork():
            os.wait()
        else:
            signal.alarm(60)
            print(alkajit.lambdify([], 2)(), flush=True)
            os._exit(0)"""
    result = run_python("-W", "ignore::DeprecationWarning", "-c", code)
    assert (result.stdout, result.stderr) == ("2.0\n", "")

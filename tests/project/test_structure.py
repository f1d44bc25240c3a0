"""What imports what, what is public, and what `import alkajit` loads."""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from importlib.util import resolve_name

import numpy as np
import pytest

import alkajit
from alkajit import arrays, egraph
from alkajit.integrations import registry
from alkajit.ir import Op
from tests.support import ROOT, run_python, x

# Pickles hold the loader's name, and it imports the classes whose `__reduce__` names it.
PICKLE_LOADER = "alkajit.api.pickling", "alkajit._stored"
# What each file that imports by name may load. Lazy public names are also imported for type checkers.
IMPORTED_BY_NAME = {
    "alkajit.arrays.__init__": [f"alkajit.arrays{name}" for name in arrays.REGISTRY],
    "alkajit.integrations.registry": [f"alkajit.integrations{name}" for name in registry.REGISTRY],
    "alkajit.special.__init__": [
        f"alkajit.special.{op.spec.expansion.split('.')[0]}" for op in Op if op.spec.expansion
    ],
    "alkajit.support.lazy": [],
    "alkajit.support.torch_internals": [],  # PyTorch's modules
    "alkajit.arrays.jax_internals": [],  # JAX's
    # A program's data names the function that made a node, much as a pickle does.
    "alkajit.frontend.functions.custom_derivatives": [],
    "alkajit.ir.encoding": [],
}
# The layers that may import each library. cuda.pathfinder only finds files, and needs no GPU.
USERS = {
    "sympy": {"frontend", "egraph", "accuracy", "api", "cli"},
    "llvmlite": {"codegen", "runtime", "cli"},
    "cuda.bindings": {"runtime"},
    "cuda.core": {"arrays"},
}
# Modules of ours, and of other libraries.
NOT_FOR_A_FIRST_RESULT = """
    accuracy cli egraph.engine api.capture api.explain api.pickling api.display.html autodiff.reverse
    autodiff.rules.special frontend.serialize frontend.functions.special frontend.lowering.other_rules
    codegen.body codegen.gpu codegen.ptx runtime.cuda.target runtime.cpu.reductions dispatch.on_device
    optimize.formulas optimize.loops.sums
    cuda.bindings tqdm sympy.codegen sympy.tensor.array.expressions"""
PUBLIC = {
    "alkajit": """
        AlkajitError ArgumentTypeError ArgumentValueError AxisError CaptureError CompileError DriverError
        ExportError LaunchError LibdeviceError NoTargetError OutOfMemoryError ParseError ShapeError
        TableIndexError UnboundSymbolError UnsupportedError
        CompiledFunction CudaCompiledFn DeviceArray Graph GraphCache GraphNode Report
        capture compile_cuda device_count egraph improve lambdify to_device""",
    "alkajit.egraph": "ASSOCIATIVITY EGraph Rule Stop",
    "CompiledFunction": """
        all any argmax argmin max mean min norm prod sum compile explain low_level_callable value_and_grad
        jacobian hessian rows columns""",
    "CudaCompiledFn": "call_batch call_batch_on call_device_ptrs n_inputs n_outputs ptx",
    "DeviceArray": "copy device dtype item nbytes ndim numpy ptr shape size strides",
    "Graph": "clone kernel_count launch nodes stream update",
    "GraphCache": "clear get_or_create maxsize remove",
    "GraphNode": "update",
    "Report": """
        arithmetic_seconds bound bytes_per_point counts_after counts_before floor_seconds llvm_ir local_bytes
        memory_seconds obstacles operations_after operations_before ptx registers""",
    "EGraph": "add class_count device equal extract rebuild row_count run union",
    "Rule": "lhs name rhs when",
}


def module_of(name):
    """The file of ours that defines a dotted name, as `a.b` or `a.__init__`. Other names stay as they are."""
    for prefix in (name, name.rpartition(".")[0]):
        for module in (prefix, f"{prefix}.__init__"):
            if (ROOT / f"{module.replace('.', '/')}.py").is_file():
                return module
    return name


def imports_of(module, tree):
    """Every import: those inside functions, those for type checkers, and those by name."""
    yield from IMPORTED_BY_NAME.get(module, ())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "lazy.module":
            yield resolve_name(node.args[0].value, module.rpartition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def sources():
    paths = [*ROOT.glob("alkajit/**/*.py"), *ROOT.glob("libdevice_locator/*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8") for path in paths}


@pytest.fixture(scope="module")
def imports(sources):
    """Pairs of a module and what it imports."""
    trees = {module: ast.parse(text) for module, text in sources.items()}
    return {(module, module_of(name)) for module, tree in trees.items() for name in imports_of(module, tree)}


@pytest.fixture(scope="module")
def own_imports(imports):
    assert PICKLE_LOADER in imports
    return {pair for pair in imports if pair[1].startswith("alkajit.")} - {PICKLE_LOADER}


def test_each_layer_imports_only_those_below_it_in_the_manual(sources, own_imports):
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    listed = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.MULTILINE)
    layers = [*reversed(listed[1:]), "_stored", "__init__", listed[0], "__main__"]
    rank = {module: layers.index(module.split(".")[1]) for module in sources if module.startswith("alkajit.")}
    assert [(module, other) for module, other in own_imports if rank[other] > rank[module]] == []
    assert len(list(ROOT.glob("alkajit/*.py"))) <= 6


def test_no_folder_has_a_cycle_among_its_files_and_subfolders(own_imports):
    graph = defaultdict(set)
    for module, other in own_imports:
        ours, theirs = module.split("."), other.split(".")
        depth = next(n for n, pair in enumerate(zip(ours, theirs, strict=False), 1) if len(set(pair)) > 1)
        graph[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    graphlib.TopologicalSorter(graph).prepare()  # which raises, and names any cycle


def test_no_import_by_name_escapes_these_checks(sources):
    dynamic = {
        module
        for module, text in sources.items()
        if re.search(r"import_module|__import__|resolve_name", text)
    }
    assert dynamic == IMPORTED_BY_NAME.keys()


@pytest.mark.parametrize("library", USERS)
def test_a_library_is_imported_only_by_its_layers(imports, library):
    users = {module.split(".")[1] for module, other in imports if f"{other}.".startswith(f"{library}.")}
    assert users == USERS[library]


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
        from sympy.abc import x
        import sympy
        alkajit.lambdify(x, sympy.sin(x) / x + sympy.pi)([1.0] * 2000)
        print(*sys.modules)"""
    run_python("-c", code)  # which builds the interpreter
    imported, called = (set(line.split()) for line in run_python("-c", code).stdout.splitlines())
    ours = {name for name in imported if name.startswith(("alkajit.", "llvmlite", "cuda."))}
    support = [f"support.{name}" for name in ("collector", "headroom", "lazy", "locks")]
    assert ours == {f"alkajit.{name}" for name in ("support", *support, "egraph", "errors")}
    loaded = {name.removeprefix("alkajit.") for name in called}
    assert loaded.intersection(NOT_FOR_A_FIRST_RESULT.split()) == set()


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

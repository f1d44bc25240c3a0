import os
import subprocess
import sys
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

import alkajit
from alkajit.cli.main import main
from alkajit.codegen.llvm import parts
from alkajit.codegen.ptx import nvptx, ptxas
from alkajit.ir import checkpoints
from alkajit.ir.verify import verify
from alkajit.planning.binding import native
from alkajit.runtime import cache
from alkajit.runtime.cpu import threads
from alkajit.runtime.cuda.device import open_gpu

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
pytest.register_assert_rewrite("tests.support")

from tests.support import tiers  # noqa: E402  After the line above, for its asserts.

MAX_WORKERS = 8  # each has its own threads for every core, and its own context on the GPU
WORKER_BYTES = 3 * 2**30
QUICK_STRIDE = 25  # odd, so that the cases alternate between the two dtypes

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests where there is no GPU")
    parser.addoption("--rounds", type=int, default=1, help="lengthen the random tests by this factor")
    parser.addoption(
        "--auto-tier", action="store_true", help="choose tiers as for a user, instead of running both"
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help=f"run one CPU case in {QUICK_STRIDE} of each test that is not marked slow",
    )


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers():
    """Limit `-n auto` to what the memory and one GPU can serve. A number after `-n` is taken as it is."""
    workers = min((yield), MAX_WORKERS)
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        workers = min(workers, max(1, memory // WORKER_BYTES))
    return workers


def quick_sample(items):
    """The first CPU case of each test that is not slow, and every `QUICK_STRIDE`th after it."""
    cases = defaultdict(list)
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("gpu")):
            cases[item.path, item.originalname].append(item)
    return [item for group in cases.values() for item in group[::QUICK_STRIDE]]


@pytest.hookimpl(trylast=True)  # so that --quick samples what -k and -m have left
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        sample = quick_sample(items)
        config.hook.pytest_deselected(items=list(set(items) - set(sample)))
        items[:] = sample
    # Once JAX has used a GPU, its threads invalidate global captures, so those come first.
    # Huge tests come last, since each waits until no other worker is in a test.
    items.sort(key=lambda item: (item.path.name != "test_captures.py", bool(item.get_closest_marker("huge"))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not alkajit.device_count():
        if item.config.getoption("--require-gpu"):
            pytest.fail("no GPU, and --require-gpu was given", pytrace=False)
        pytest.skip("no GPU")


@pytest.fixture(autouse=True, scope="session")
def verified_ir():
    """Verify every program that a frontend or a pass makes in this process."""
    checkpoints.observers.append(verify)
    yield
    checkpoints.observers.remove(verify)


@pytest.fixture(autouse=True, scope="session")
def loaded_bytecode_machine():
    """Load it before any test, since it would add an entry to the cache of the first that needs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALKAJIT_CACHE_MIB", "0")
        native._machine.compile()


@pytest.fixture(autouse=True)
def huge_tests_run_alone(request, tmp_path_factory):
    """Among parallel workers, a huge test holds a lock exclusively, and any other test holds it shared."""
    is_huge = request.node.get_closest_marker("huge")
    if not hasattr(request.config, "workerinput"):
        yield
    elif sys.platform == "win32":
        if is_huge:
            pytest.skip("needs the GPU to itself: run it without -n")
        yield
    else:
        import fcntl

        with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if is_huge else fcntl.LOCK_SH)
            yield
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would leave it to any child that the test forked


@pytest.fixture(autouse=True)
def few_new_processes(request, monkeypatch):
    """Under --quick, only the first test of each file may call `run_python`, which takes a second."""
    if request.config.getoption("--quick"):
        first = next(item for item in request.session.items if item.path == request.path)
        if request.node is not first:
            monkeypatch.setenv("SKIP_NEW_PROCESSES", "1")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test compiles afresh, and none touches the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ALKAJIT_CACHE_DIR", str(folder))
    monkeypatch.delenv("ALKAJIT_CACHE_MIB", raising=False)
    cache._recent.clear()
    return folder


@pytest.fixture(autouse=True)
def both_tiers(request, monkeypatch):
    """Run compiled code, so that the interpreter hides no fault of the compiler, and compare the two."""
    marked = request.node.get_closest_marker
    # An interpreter that was built under a patch would serve the later tests too.
    if marked("compiled_only") or "outline_everything" in request.fixturenames:
        tiers.always_compile(monkeypatch.setattr)
    elif not marked("auto_tier") and not request.config.getoption("--auto-tier"):
        tiers.always_compile(monkeypatch.setattr)
        tiers.compare_tiers(monkeypatch, on_gpu="device" in request.fixturenames)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def small_parameters(monkeypatch):
    """As before CUDA 12.1, so that a few hundred arguments need a buffer in the GPU's memory."""
    if alkajit.device_count():
        monkeypatch.setattr(open_gpu(0), "largest_parameter", nvptx.SMALL_PARAMETER)


@pytest.fixture
def assemble(tmp_path):
    assert ptxas.locate(), "ptxas is missing: install nvidia-cuda-nvcc"

    def run(ptx, arch):
        source = tmp_path / "kernel.ptx"
        source.write_text(ptx)
        command = [ptxas.locate(), f"-arch={arch}", source, "-o", tmp_path / "kernel.cubin"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")

    return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in an empty folder, and return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        return main(argv), *capsys.readouterr()

    return run


@pytest.fixture
def rounds(pytestconfig):
    """The factor by which `--rounds` lengthens the random tests."""
    return pytestconfig.getoption("--rounds")


@pytest.fixture
def outline_everything(monkeypatch):
    """Cut every kernel into parts of a few instructions. Many share a module, which is quicker."""
    for limits in parts.ON_CPU, parts.ON_GPU:
        monkeypatch.setattr(limits, "whole", 0)
        monkeypatch.setattr(limits, "part", 3)


@pytest.fixture
def short_slices(monkeypatch):
    """Make a threaded CPU call return to Python often, so that even a short one reports progress."""
    monkeypatch.setattr(threads, "_SLICE_SECONDS", 1e-5)

import sys

import pytest

from libdevice_locator import LibdeviceNotFoundError, _search, find_libdevice
from tests.support import run_python


def plant(folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "libdevice.10.bc"
    path.write_bytes(b"BC\xc0\xde")
    return path


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no libdevice anywhere, whose system folders lie under `tmp_path`."""
    for name in ("ALKAJIT_LIBDEVICE_PATH", "CUDA_PATH", "CUDA_HOME", "CUDA_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "toolkit" / "bin"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "target")])
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    monkeypatch.setattr(_search, "_SYSTEM_FOLDERS", (str(tmp_path / "cuda-*" / "libdevice"),))
    monkeypatch.setenv("CUDA_ROOT", str(tmp_path / "root"))


@pytest.mark.parametrize("levels_up", [0, 1, 3])
def test_the_override_names_the_file_its_folder_or_a_toolkit(levels_up, tmp_path, monkeypatch):
    path = plant(tmp_path / "nvvm" / "libdevice")
    monkeypatch.setenv("ALKAJIT_LIBDEVICE_PATH", str([path, *path.parents][levels_up]))
    assert find_libdevice() == path


@pytest.mark.parametrize(
    ("name", "fault"),
    [("absent", "does not exist"), ("", "holds no readable"), ("text", "not readable LLVM")],
)
def test_a_wrong_override_is_an_error(name, fault, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("text")
    monkeypatch.setenv("ALKAJIT_LIBDEVICE_PATH", str(tmp_path / name))
    with pytest.raises(LibdeviceNotFoundError, match=f"ALKAJIT_LIBDEVICE_PATH .*{fault}"):
        find_libdevice()


@pytest.mark.usefixtures("bare")
@pytest.mark.parametrize(
    "folder",
    [
        "target/nvidia/cu13/nvvm/libdevice",
        "prefix/nvvm/libdevice",
        "root/nvvm/libdevice",
        "toolkit/nvvm/libdevice",
        "cuda-13.0/libdevice",
    ],
)
def test_folders_that_pathfinder_misses(folder, tmp_path):
    nvcc = tmp_path / "toolkit" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.touch(0o755)
    path = plant(tmp_path / folder)
    assert find_libdevice() == path


@pytest.mark.usefixtures("bare")
def test_failure_lists_the_places_and_the_cure(tmp_path):
    with pytest.raises(LibdeviceNotFoundError) as caught:
        find_libdevice()
    for part in ("cuda.pathfinder", tmp_path / "root", tmp_path / "cuda-*", "pip install nvidia-nvvm"):
        assert str(part) in str(caught.value)


def test_as_a_command(tmp_path):
    found = run_python("-m", "libdevice_locator")
    assert (found.returncode, found.stdout) == (0, f"{find_libdevice()}\n")
    failed = run_python("-m", "libdevice_locator", ALKAJIT_LIBDEVICE_PATH=str(tmp_path))
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith("ALKAJIT_LIBDEVICE_PATH")

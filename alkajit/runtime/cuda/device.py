"""Opens each GPU once for the process."""

from alkajit.runtime.cache import get_or_create
from alkajit.runtime.values import read_integer
from . import driver
from .context import GpuContext
from .driver import PER_THREAD, check
from .pool import Pool


class Gpu(GpuContext):
    """An open GPU: its context, and its memory pool."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.pool = Pool(self)


_open_gpus: dict[int, Gpu] = {}


def open_gpu(ordinal: int) -> Gpu:
    ordinal = read_integer("the device's ordinal", ordinal)
    driver.api()  # a forked child inherits the open ones
    return get_or_create(_open_gpus, ordinal, lambda: Gpu(ordinal))


def gpu_of_stream(stream: int) -> Gpu:
    cu, action = driver.api(), "looking up the stream"
    if stream == PER_THREAD:
        return open_gpu(int(cu.cuCtxGetDevice()[1] or 0))
    check(action, cu.cuCtxPushCurrent(check(action, cu.cuStreamGetCtx(stream))))
    device = cu.cuCtxGetDevice()
    cu.cuCtxPopCurrent()
    gpu = open_gpu(int(check(action, device)))
    gpu.check_stream(stream)
    return gpu


def is_open(ordinal: int) -> bool:
    return ordinal in _open_gpus

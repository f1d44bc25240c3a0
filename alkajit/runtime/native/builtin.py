"""Turns a helper that is written in LLVM IR into a built-in function of Python."""

import ctypes
import functools
from typing import Any

from alkajit.codegen.cpu.host import detect_host
from alkajit.support.immortal import keep_forever
from .jit import load_jit_module

_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(text: str, closure: ctypes.Structure, trailer: bytes, owner: object) -> Any:
    """Make a Python built-in of `@call` in the LLVM `text`. Its `self` is `closure`'s bytes and `trailer`.

    The function keeps `owner` and the closure's objects alive, as its `__module__`.
    """
    return _new_function(ctypes.addressof(_method(text)), bytes(closure) + trailer, (closure, owner))


@functools.cache
def _method(text: str) -> _PyMethodDef:
    method = _PyMethodDef(b"alkajit", helper_address(text, "call"), _METH_FASTCALL, None)
    keep_forever(method)  # a function reads it even as it is freed
    return method


@functools.cache
def helper_address(text: str, name: str) -> int:
    """The address of a function in this LLVM text, which stays loaded for the life of the process."""
    module = load_jit_module((text,), lambda: text, detect_host(), name)
    module.keep_forever()
    return module.addresses[name]

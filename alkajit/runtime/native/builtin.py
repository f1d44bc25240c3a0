"""Makes built-in functions for Python out of the helpers in LLVM IR."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from alkajit.codegen.cpu.host import detect_host
from alkajit.support.immortal import keep_forever
from .jit import load_jit_module

_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(text: str, recipe: Sequence[int], kept: object, more: bytes = b"") -> Any:
    """The text's `@call`, whose `self` is the recipe's words and then `more`. It keeps `kept` alive."""
    packed = struct.pack(f"={len(recipe)}Q", *recipe) + more
    return _new_function(ctypes.addressof(_method(text)), packed, kept)  # that becomes its `__module__`


@functools.cache
def _method(text: str) -> _Method:
    library = load_jit_module((text,), lambda: text, detect_host(), "call")
    library.keep_forever()
    method = _Method(b"alkajit", library.addresses["call"], _METH_FASTCALL, None)
    keep_forever(method)  # a function reads it even as it is freed
    return method

"""Keeps objects from ever being freed, even as Python exits."""

import ctypes
from collections.abc import Callable

keep_forever: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("Py_IncRef", ctypes.pythonapi)
)

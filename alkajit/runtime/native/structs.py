"""The structs that Python fills and the `.ll` files read, each defined once.

A `.ll` file uses one as the type `%Name`. There, `$unpack(Name, %pointer)` loads every field into a value of
the field's name, and `$index(Name.field)` is a field's number.
"""

import ctypes
import re
from ctypes import c_char_p, c_double, c_int64, c_void_p, py_object

_LLVM_TYPES = {c_int64: "i64", c_double: "double", c_void_p: "ptr", c_char_p: "ptr", py_object: "ptr"}


class Integrand(ctypes.Structure):
    """The closure data of integrand.ll. In memory it is followed by each operand's argument index."""

    _fields_ = (
        ("kernel", c_void_p),
        ("arguments", c_int64),
        ("operands", c_int64),
        ("error", py_object),  # the class to raise for a wrong number of arguments
    )


class GpuLaunch(ctypes.Structure):
    """The closure data of launch.ll. In memory it is followed by its `Slot`s and the argument buffer."""

    _fields_ = (
        ("get_context", c_void_p),
        ("push_context", c_void_p),
        ("pop_context", c_void_p),
        ("launch_kernel", c_void_p),
        ("context", c_void_p),
        ("kernel", c_void_p),
        ("blocks", c_int64),
        ("threads", c_int64),
        ("shared_bytes", c_int64),  # of dynamic shared memory, for each block
        # Unless `points` is 0, the last slot is the number of points, and that decides the blocks.
        ("points", c_int64),  # that each thread takes
        ("few", c_int64),  # the most points of which each thread takes only one
        ("uses_pdl", c_int64),
        ("slots", c_int64),
        ("buffer_words", c_int64),
        ("raise_error", py_object),  # takes the driver's status
        ("none", py_object),
    )


class Slot(ctypes.Structure):
    """A word of the argument buffer that changes with each launch."""

    _fields_ = (
        ("source", c_int64),  # the number of the launch argument
        ("code", c_int64),  # the character by which `struct` knows its type: Q, d or f
    )


class StreamOrder(ctypes.Structure):
    """The closure data of order.ll."""

    _fields_ = (
        ("get_context", c_void_p),
        ("push_context", c_void_p),
        ("pop_context", c_void_p),
        ("get_stream_context", c_void_p),
        ("is_capturing", c_void_p),
        ("create_event", c_void_p),
        ("record_event", c_void_p),
        ("wait_for_event", c_void_p),
        ("destroy_event", c_void_p),
        ("context", c_void_p),
        ("spare_event", c_void_p),  # the address of a word that holds an event, or 0
        ("may_decline", c_int64),
        ("raise_error", py_object),  # takes the driver's status
    )


class PoolJob(ctypes.Structure):
    """The range of points that the thread pool runs a kernel on, in chunks."""

    _fields_ = (
        ("kernel", c_void_p),
        ("buffer", c_char_p),
        ("tape", c_void_p),
        ("start", c_int64),
        ("stop", c_int64),
        ("chunk_size", c_int64),
        ("chunks", c_int64),
    )


class Worker(ctypes.Structure):
    """A thread of the pool, and the lock on which it sleeps."""

    _fields_ = (("is_asleep", c_int64), ("lock", c_void_p))


_FIELDS = {
    struct.__name__: {name: _LLVM_TYPES[type] for name, type, *_ in struct._fields_}
    for struct in (Integrand, GpuLaunch, Slot, StreamOrder, PoolJob, Worker)
}


def with_structs(text: str) -> str:
    """Define the structs that a `.ll` file uses, and expand its `$unpack` and `$index`."""

    def unpack(match: re.Match[str]) -> str:
        struct, pointer = match.groups()
        lines = [f"%{struct}.fields = load %{struct}, ptr {pointer}, align 1"]
        lines += [
            f"%{name} = extractvalue %{struct} %{struct}.fields, {n}"
            for n, name in enumerate(_FIELDS[struct])
        ]
        return "\n".join(lines)

    text = re.sub(r"\$unpack\((\w+), (\S+)\)", unpack, text)
    text = re.sub(r"\$index\((\w+)\.(\w+)\)", lambda match: str([*_FIELDS[match[1]]].index(match[2])), text)
    used = (struct for struct in _FIELDS if f"%{struct}" in text)
    return "".join(f"%{name} = type {{ {', '.join(_FIELDS[name].values())} }}\n" for name in used) + text

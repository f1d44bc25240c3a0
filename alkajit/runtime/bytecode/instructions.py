"""The instructions of the bytecode, each as a function that emits its code.

The operands `to` and `first` are numbers of registers. So is one that stands for a Python object in the call,
such as `item`. Objects' fields are read at the offsets that the C ABIs of Python and NumPy fix.
"""

import sys

from alkajit.codegen.abi import WORD
from alkajit.codegen.cpu.vectors import CACHE_LINE
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.script import Word, Words
from alkajit.codegen.llvm.values import I64
from alkajit.runtime.cpu.packer import PAGE
from .machine import OBJECT_HEADER, TUPLE_ITEMS, Instruction, Machine

_REFERENCES = OBJECT_HEADER - 2 * WORD + 4 * (sys.byteorder == "big")  # the low half of an object's count
_LIST_ITEMS = OBJECT_HEADER + WORD  # the offset of the pointer to them
# The offsets of fields in NumPy's arrays, and in their dtypes.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(OBJECT_HEADER, OBJECT_HEADER + 7 * WORD, WORD)
_SCALAR_TYPE, _BYTE_ORDER = OBJECT_HEADER, OBJECT_HEADER + WORD + 2
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_EQUAL = 2  # Py_EQ
ALIGNED, WRITEABLE, WARNS_ON_WRITE = 0x100, 0x400, 2**31  # flags of arrays
MAX_PADDING = 3 * CACHE_LINE  # that `new_view` puts after an array

ALL: list[Instruction] = []  # by opcode


def _instruction(function: Instruction) -> Instruction:
    ALL.append(function)
    return function


# The call


@_instruction
def begin(vm: Machine, following: Word, positional: Word, named: Word) -> None:
    """Start a form for so many values, and put those in the first registers."""
    vm.begin_form(following)
    found = vm.variable(0)
    with vm.if_then(vm.keywords.differs(0)):
        found.set(vm.length_of(vm.keywords))
    vm.require(vm.positional.equals(positional) & found.equals(named))
    with vm.for_range(0, positional + named) as number:
        vm.registers[number] = vm.at(vm.arguments)[number]


@_instruction
def keyword(vm: Machine, number: Word, name: Word) -> None:
    with vm.if_then((found := vm.at(vm.keywords + TUPLE_ITEMS)[number]).differs(name)):
        vm.require((vm.api("PyUnicode_Compare", found, name) & 0xFFFFFFFF).equals(0))


@_instruction
def decline(vm: Machine) -> None:
    vm.decline()


@_instruction
def finish(vm: Machine, result: Word, countdown: Word, callback: Word) -> None:
    """Return an object. Count down the word at an address, and at 0 call a Python function first."""
    vm.at(countdown)[0] = left = vm.at(countdown)[0] - 1
    item = vm.reference(vm.registers[result])
    with vm.if_then(left.compare("sle", 0)):
        answer = vm.api("PyObject_CallNoArgs", callback)
        with vm.if_then(answer.equals(0)):
            vm.api("Py_DecRef", item)
            vm.finish(0)
        vm.api("Py_DecRef", answer)
    vm.finish(item)


# Reading objects


@_instruction
def check_type(vm: Machine, item: Word, one: Word, other: Word) -> None:
    found = vm.type_of(vm.registers[item])
    vm.require(found.equals(one) | found.equals(other))


@_instruction
def check_same(vm: Machine, item: Word, expected: Word) -> None:
    """Check that an object equals another. Comparing them must not raise."""
    vm.require(_is_true(vm.api("PyObject_RichCompareBool", vm.registers[item], expected, _EQUAL)))


@_instruction
def unpack(vm: Machine, first: Word, sequence: Word, length: Word) -> None:
    """Put the items of a list or a tuple of this length in consecutive registers."""
    found = vm.type_of(item := vm.registers[sequence])
    is_list, items = found.equals(vm.constant("list_type")), vm.variable(item + TUPLE_ITEMS)
    vm.require(is_list | found.equals(vm.constant("tuple_type")))
    vm.require(vm.length_of(item).equals(length))
    with vm.if_then(is_list):
        items.set(vm.at(item + _LIST_ITEMS)[0])
    with vm.for_range(0, length) as number:
        vm.registers[first + number] = vm.at(items)[number]


@_instruction
def read_int(vm: Machine, to: Word, item: Word, type: Word) -> None:
    """Read a Python integer of this type that fits 64 bits."""
    vm.require(vm.type_of(vm.registers[item]).equals(type))
    overflow = vm.stack(1)
    vm.registers[to] = vm.api("PyLong_AsLongLongAndOverflow", vm.registers[item], overflow)
    vm.require(vm.read("i32", overflow).compare("eq", 0))


@_instruction
def read_real(
    vm: Machine, to: Word, item: Word, integer: Word, real: Word, twin: Word, integer_limit: Word
) -> None:
    """Read a float of either of two types, or an integer whose magnitude is below a limit, as a float64."""
    found = vm.type_of(number := vm.registers[item])
    vm.require(found.equals(real) | found.equals(twin) | found.equals(integer))
    with vm.if_then(found.differs(integer)):
        vm.registers[to] = vm.at(number + OBJECT_HEADER)[0]
    with vm.if_then(found.equals(integer)):
        read_int(vm, to, item, integer)
        to_float64(vm, to)
        check_below(vm, to, integer_limit)


@_instruction
def read_array(
    vm: Machine, to: Word, array: Word, ndarray: Word, scalar_type: Word, rank: Word, mask: Word, flags: Word
) -> None:
    """Check an array's type, dtype, rank and flags, keep it alive, and get its address."""
    vm.require(vm.type_of(item := vm.registers[array]).equals(ndarray))
    dtype = vm.at(item + _DTYPE)[0]
    vm.require(
        vm.at(dtype + _SCALAR_TYPE)[0].equals(scalar_type)
        & vm.read("i8", dtype + _BYTE_ORDER).compare("ne", _SWAPPED)
        & vm.widened(vm.read("i32", item + _RANK)).equals(rank)
        & (vm.widened(vm.read("i32", item + _FLAGS)) & mask).equals(flags)
    )
    vm.api("Py_IncRef", vm.own(item))
    vm.registers[to] = vm.at(item + _DATA)[0]


@_instruction
def read_layout(
    vm: Machine, to: Word, shape: Word, strides: Word, rank: Word, unit: Word, itemsize: Word, int_type: Word
) -> None:
    """Copy tuples of extents and of strides, so that `to` stands for an array in the instructions below.

    It fills `3 + 2 * rank` registers. Strides count `unit` bytes, and must be multiples of `itemsize`.
    """
    vm.registers[to] = vm.frame + (to + 1) * WORD - _SHAPE
    for field, (source, first) in enumerate([(shape, to + 3), (strides, to + 3 + rank)], 1):
        vm.registers[to + field] = vm.frame + first * WORD
        vm.require(vm.length_of(numbers := vm.registers[source]).equals(rank))
        with vm.for_range(0, rank) as axis:
            vm.require(vm.type_of(item := vm.at(numbers + TUPLE_ITEMS)[axis]).equals(int_type))
            number = vm.api("PyLong_AsLongLong", item)
            if source is strides:
                vm.require(((number := number * unit) & (itemsize - 1)).equals(0))
            vm.registers[first + axis] = number


@_instruction
def check_axis(vm: Machine, array: Word, axis: Word, extent: Word, stride: Word) -> None:
    shape, strides = _layout(vm, array)
    vm.require(shape[axis].equals(extent) & strides[axis].equals(stride))


@_instruction
def split_rows(vm: Machine, first: Word, array: Word, address: Word, axis: Word, extent: Word) -> None:
    """Put the addresses along an axis of this extent in consecutive registers."""
    shape, strides = _layout(vm, array)
    vm.require(shape[axis].equals(extent))
    with vm.for_range(0, extent) as row:
        vm.registers[first + row] = vm.registers[address] + row * strides[axis]


@_instruction
def read_shape(vm: Machine, first: Word, count: Word, array: Word, axis: Word, rank: Word) -> None:
    """Get the extents of so many axes from `axis` on, and their product, which must not be 0."""
    (shape, _), product = _layout(vm, array), vm.variable(1)
    with vm.for_range(0, rank) as number:
        vm.registers[first + number] = extent = shape[axis + number]
        product.set(product * extent)
    vm.require(product.differs(0))
    vm.registers[count] = product


@_instruction
def check_flat(vm: Machine, array: Word, axis: Word, rank: Word, first: Word, step: Word) -> None:
    """Check that so many axes have the extents in the registers, and points `step` bytes apart in C order."""
    (shape, strides), stride = _layout(vm, array), vm.variable(step)
    with vm.for_range(0, rank) as from_end:
        number = rank - from_end - 1
        extent = shape[axis + number]
        is_in_order = strides[axis + number].equals(stride) | extent.equals(1)
        vm.require(extent.equals(vm.registers[first + number]) & is_in_order)
        stride.set(stride * extent)


def _layout(vm: Machine, array: Word) -> list[Words]:
    return [vm.at(vm.at(vm.registers[array] + field)[0]) for field in (_SHAPE, _STRIDES)]


# Words


@_instruction
def constant(vm: Machine, to: Word, word: Word) -> None:
    vm.registers[to] = word


@_instruction
def add(vm: Machine, to: Word, source: Word, offset: Word) -> None:
    vm.registers[to] = vm.registers[source] + offset


@_instruction
def multiply_add(vm: Machine, to: Word, source: Word, count: Word, factor: Word) -> None:
    vm.registers[to] = vm.registers[source] + vm.registers[count] * factor


@_instruction
def address_of(vm: Machine, to: Word, register: Word) -> None:
    vm.registers[to] = vm.frame + register * WORD


@_instruction
def load(vm: Machine, to: Word, address: Word, offset: Word) -> None:
    vm.registers[to] = vm.at(vm.registers[address] + offset)[0]


@_instruction
def store(vm: Machine, address: Word, source: Word) -> None:
    vm.at(vm.registers[address])[0] = vm.registers[source]


@_instruction
def load_int32(vm: Machine, to: Word, address: Word, offset: Word) -> None:
    vm.registers[to] = vm.widened(vm.read("i32", vm.registers[address] + offset), "sext")


@_instruction
def load_float32(vm: Machine, to: Word, address: Word, offset: Word) -> None:
    vm.registers[to] = _bits(vm, vm.read("float", vm.registers[address] + offset).cast("fpext", "double"))


@_instruction
def to_float64(vm: Machine, register: Word) -> None:
    """Convert an integer, which must be exact as a float64."""
    integer = vm.registers[register]
    vm.require(integer + 2**53 < 2**54)
    vm.registers[register] = _bits(vm, integer.cast("sitofp", "double"))


@_instruction
def to_float32(vm: Machine, register: Word) -> None:
    single = vm.registers[register].real().cast("fptrunc", "float")
    vm.store(vm.pointer(vm.frame + register * WORD), single.value)


def _bits(vm: Machine, number: Number) -> Word:
    return Word(vm, number.bits().value)


# Checks on words


@_instruction
def check_equal(vm: Machine, register: Word, word: Word) -> None:
    vm.require(vm.registers[register].equals(word))


@_instruction
def check_less(vm: Machine, register: Word, limit: Word) -> None:
    vm.require(vm.registers[register] < limit)


@_instruction
def check_address(vm: Machine, register: Word, itemsize: Word) -> None:
    address = vm.registers[register]
    vm.require(address.differs(0) & (address & (itemsize - 1)).equals(0))


@_instruction
def check_below(vm: Machine, register: Word, limit: Word) -> None:
    vm.require(vm.registers[register].real().intrinsic("fabs").compare("olt", limit.real()))


@_instruction
def check_within(vm: Machine, first: Word, count: Word, low: Word, high: Word) -> None:
    """Check that the magnitudes in so many registers lie between two others, or are 0, infinite or NaN."""
    with vm.for_range(first, first + count) as register:
        size = vm.registers[register] & (2**63 - 1)  # whose bits are ordered as the numbers are
        vm.require(((low < size) & (size < high)) | size.equals(0) | (size >= 0x7FF << 52))


@_instruction
def check_float32_precision(vm: Machine, register: Word, max_error: Word) -> None:
    """Check that float32 keeps the digits of a number's distance from a multiple of 1/2."""
    value = vm.registers[register].real()
    error = (value - value.cast("fptrunc", "float").cast("fpext", "double")).intrinsic("fabs")
    distance = (value - (value * 2).intrinsic("rint") * 0.5).intrinsic("fabs")
    is_huge = value.intrinsic("fabs").compare("uge", 2.0**127)
    vm.require(is_huge | error.compare("ole", distance * max_error.real()))


@_instruction
def check_apart(vm: Machine, one: Word, other: Word, may_coincide: Word) -> None:
    """Check that two ranges of addresses do not overlap. Each is a pair of registers."""
    (low, high), (other_low, other_high) = ((vm.registers[n], vm.registers[n + 1]) for n in (one, other))
    vm.require((other_low >= high) | (low >= other_high) | (may_coincide.differs(0) & low.equals(other_low)))


# Kernels. A `kernel` is the address of a `KernelState`.


@_instruction
def check_small(vm: Machine, kernel: Word, count: Word) -> None:
    vm.require(vm.at(kernel)[2] >= vm.registers[count])


@_instruction
def run(vm: Machine, kernel: Word, first: Word, count: Word, may_release: Word) -> None:
    """Run a kernel whose argument buffer is the registers from `first` on. A long run releases the GIL."""
    address, tape, _, most_with_gil = (vm.at(kernel)[field] for field in range(4))
    points, thread = vm.registers[count], vm.variable(0)
    with vm.if_then(may_release.differs(0) & (most_with_gil < points)):
        thread.set(vm.api("PyEval_SaveThread"))
    vm.api(address, vm.frame + first * WORD, 0, points, tape)
    with vm.if_then(thread.differs(0)):
        vm.api("PyEval_RestoreThread", thread)


# Results. Nothing that comes before a kernel may start the garbage collector, which could run any Python.


@_instruction
def new_scalar(vm: Machine, to: Word, address: Word, spare: Word, allocate: Word) -> None:
    """Make a float or a NumPy scalar, and get the address of its value, for a kernel to fill in.

    The form's `spare` serves if nothing else refers to it, as a tuple does in `zip`.
    """
    is_free, item = vm.read("i32", spare + _REFERENCES).compare("eq", 1).value, vm.variable(spare)
    with vm.if_then(Word(vm, is_free)):
        vm.api("Py_IncRef", spare)
    with vm.if_then(~Word(vm, is_free)):
        item.set(vm.allocated(vm.api(allocate, vm.type_of(spare), 0)))
    vm.registers[to] = vm.own(item)
    vm.registers[address] = item + OBJECT_HEADER


@_instruction
def new_block(vm: Machine, to: Word, size: Word, new: Word, ndarray: Word, byte: Word) -> None:
    """Allocate an array of bytes. The register after `to` gets its first address on a cache line."""
    vm.api("Py_IncRef", byte)
    block = vm.allocated(vm.api(new, ndarray, byte, 1, vm.frame + size * WORD, 0, 0, 0, 0))
    vm.registers[to] = vm.own(block)
    vm.registers[to + 1] = _round_up(vm.at(block + _DATA)[0])


@_instruction
def new_view(
    vm: Machine,
    to: Word,
    address: Word,
    block: Word,
    dtype: Word,
    rank: Word,
    first: Word,
    count: Word,
    point_bytes: Word,
    new: Word,
    set_base: Word,
) -> None:
    """Make the next array in a block, with the extents from `first` on, as `HostAllocator` would place it."""
    owner, start = vm.registers[block], vm.registers[block + 1]
    vm.api("Py_IncRef", dtype)
    array = vm.api(new, vm.type_of(owner), dtype, rank, vm.frame + first * WORD, 0, start, WRITEABLE, 0)
    vm.registers[to], vm.registers[address] = vm.own(vm.allocated(array)), start
    vm.api("Py_IncRef", owner)
    vm.api(set_base, array, owner)
    pitch = _round_up(vm.registers[count] * point_bytes)
    vm.registers[block + 1] = start + pitch + (pitch & (PAGE - 1)).equals(0).select(2 * CACHE_LINE, 0)


def _round_up(size: Word) -> Word:
    return (size + (CACHE_LINE - 1)) & -CACHE_LINE


@_instruction
def choose(vm: Machine, register: Word, if_true: Word, if_false: Word) -> None:
    """Replace the boolean in a register's first byte by one of two words."""
    is_true = vm.widened(vm.read("i8", vm.frame + register * WORD)).differs(0)
    vm.registers[register] = is_true.select(if_true, if_false)


def _container(kind: str) -> Instruction:
    def build(vm: Machine, to: Word, first: Word, length: Word) -> None:
        container = vm.allocated(vm.api(f"Py{kind}_New", length))
        with vm.for_range(0, length) as from_end:
            number = length - from_end - 1
            vm.api(f"Py{kind}_SetItem", container, number, vm.reference(vm.registers[first + number]))
        vm.registers[to] = vm.own(container)

    return _instruction(build)


new_list, new_tuple = _container("List"), _container("Tuple")


@_instruction
def new_int(vm: Machine, to: Word, source: Word) -> None:
    vm.registers[to] = vm.own(vm.allocated(vm.api("PyLong_FromLongLong", vm.registers[source])))


@_instruction
def new_float(vm: Machine, to: Word, source: Word) -> None:
    item = Word(vm, vm.call(I64, "PyFloat_FromDouble", [vm.registers[source].real().value]))
    vm.registers[to] = vm.own(vm.allocated(item))


# Calls of Python. It may change any list, so a form must `keep` the items that it has unpacked.


@_instruction
def keep(vm: Machine, item: Word) -> None:
    vm.api("Py_IncRef", vm.own(vm.registers[item]))


@_instruction
def apply(vm: Machine, to: Word, function: Word, first: Word, count: Word) -> None:
    """Call a Python function on the objects in so many registers."""
    result = vm.api("PyObject_Vectorcall", function, vm.frame + first * WORD, count, 0)
    with vm.if_then(result.equals(0)):
        vm.finish(0)
    vm.registers[to] = vm.own(result)


@_instruction
def try_apply(vm: Machine, to: Word, function: Word, first: Word, count: Word, error: Word) -> None:
    """Do as `apply` does, but hand the call to Python if the function raises this class of error."""
    result = vm.api("PyObject_Vectorcall", function, vm.frame + first * WORD, count, 0)
    with vm.if_then(result.equals(0)), vm.if_then(~_is_true(vm.api("PyErr_ExceptionMatches", error))):
        vm.finish(0)
    vm.registers[to] = vm.own(vm.allocated(result))


def _is_true(answer: Word) -> Word:
    """Read the `int` that a C function has returned."""
    return (answer & 0xFFFFFFFF).equals(1)

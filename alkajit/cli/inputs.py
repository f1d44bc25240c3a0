"""What the command line reads: expressions, variable names and values."""

import codecs
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.api.options import checked_range
from alkajit.codegen.elements import FLOAT64
from alkajit.errors import ArgumentValueError, ParseError
from alkajit.frontend.text.parser import parse_number
from alkajit.frontend.text.tokens import Source, filled_lines, tokenize
from alkajit.ir.analysis.ranges import Range
from alkajit.runtime.values import host_memory
from alkajit.support.limits import POINTS, TEXT

_VALUE_FORMS = "Write x=2, x=START:STOP:COUNT or x=FILE.npy."
_RANGE_FORMS = "Write x=LOW:HIGH with finite ends, or x=2 for one value."
_FILE_SUFFIX = re.compile(r"\.(?!e\d+$)[a-z]\w*$", re.IGNORECASE)  # but 1.e5 is a number
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_sources(texts: Sequence[str], file: str | None) -> list[Source]:
    """Collect the expressions of the arguments and then of the file, less blank lines and comments."""
    documents = [(f"expression {number}", text, False) for number, text in enumerate(texts, 1)]
    if file is not None:
        origin = "standard input" if file == "-" else file
        documents.append((origin, _read_text(file, origin), True))
    sources = []
    for origin, text, is_file in documents:
        if not (found := filled_lines(text, origin, is_file)):
            raise ParseError(f"{origin} is empty", 'Give an expression, such as "sin(x)*y".')
        sources += found
    if not sources:
        raise ParseError("there is no expression", 'Give one, such as "sin(x)*y", or use --file.')
    return sources


def read_variable_list(text: str) -> list[str]:
    """Parse the names of --vars, which commas or spaces separate."""
    source = Source(text, "--vars")
    names: dict[str, None] = {}
    for token in tokenize(source):
        if token.kind == "name" and token.text not in names:
            names[token.text] = None
        elif token.kind != "end" and token.text != ",":
            problem = f"{token.text} is listed twice" if token.kind == "name" else "this is not a name"
            raise source.error(token.column, problem, "List each variable once, as in --vars x,y.")
    return list(names)


def split_assignments(
    args: Sequence[str], read: Callable[[str, str], Any]
) -> tuple[list[str], dict[str, Any]]:
    """Split command-line arguments into expressions and NAME=VALUE pairs, whose values `read` parses."""
    texts: list[str] = []
    values: dict[str, Any] = {}
    for arg in args:
        left, equals, right = arg.partition("=")
        may_assign = equals and "#" not in left and not left.endswith("!") and not right.startswith("=")
        tokens = list(tokenize(Source(left, "argument"))) if may_assign else []
        if [token.kind for token in tokens] != ["name", "end"]:
            texts.append(arg)
        elif (name := tokens[0].text) in values:
            raise ArgumentValueError(f"{name} is given two values", "Give each variable one value.")
        else:
            values[name] = read(name, right)
    return texts, values


def read_range(name: str, text: str) -> Range:
    """Parse LOW:HIGH, or one number."""
    if len(parts := text.split(":")) > 2:
        raise ArgumentValueError(f"the range of {name} has {len(parts)} parts", _RANGE_FORMS)
    ends = [parse_number(Source(part, f"the range of {name}"), _RANGE_FORMS) for part in parts]
    return checked_range(name, ends[0], ends[-1], _RANGE_FORMS)


def read_value(name: str, text: str) -> Any:
    """Parse a number or START:STOP:COUNT, or load a .npy file."""
    if text.lower().endswith(".npy"):
        return _read_array(name, text)
    if _FILE_SUFFIX.search(text.partition("#")[0]):
        raise ArgumentValueError(
            f"the value of {name} is the file {text}, but only .npy files are read",
            "Load it in Python, as with numpy.loadtxt, and write each column with numpy.save.",
        )
    parts = text.split(":")
    if len(parts) not in (1, 3):
        raise ArgumentValueError(f"the value of {name} has {len(parts)} parts", _VALUE_FORMS)
    numbers = [parse_number(Source(part, f"the value of {name}"), _VALUE_FORMS) for part in parts]
    return numbers[0] if len(numbers) == 1 else _linspace(name, *numbers)


def _linspace(name: str, start: float, stop: float, count: float) -> Any:
    if not (math.isfinite(start) and math.isfinite(stop)):
        raise ArgumentValueError(
            f"the range of {name} has an end that is not finite", "Give finite ends, as in 0:1:101."
        )
    if count < 0 or not count.is_integer():
        raise ArgumentValueError(
            f"the range of {name} has {count:g} points",
            "End the range with a count, not a step, as in 0:1:101.",
        )
    POINTS.check(count, f"the range of {name}")
    scale = 1 if math.isfinite(stop - start) else 2  # ends that far apart are halved exactly
    with host_memory(), np.errstate(over="ignore"):  # in the last point, which NumPy then sets to the end
        points = np.linspace(start / scale, stop / scale, int(count), dtype=FLOAT64)
    points *= scale
    return points


def _read_array(name: str, path: str) -> Any:
    with open(os.path.expanduser(path), "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except MemoryError:
            raise
        except Exception as error:  # a damaged header can raise almost anything
            raise ArgumentValueError(
                f"{path}, the value of {name}, cannot be read: {error}",
                "Save an array of numbers with numpy.save.",
            ) from None


def _read_text(file: str, origin: str) -> str:
    if file == "-" and sys.stdin is None:
        raise ParseError("standard input is closed", "Pipe the expressions in, or name a file.")
    with contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
        data = stream.read(TEXT.most + 1)  # it may have no end
    TEXT.check(len(data), origin)
    encoding = next((name for name, marks in _ENCODINGS.items() if data.startswith(marks)), "utf-8-sig")
    # Bytes that do not decode are harmless in a comment. Elsewhere the tokenizer points at them.
    return data.decode(encoding, errors="replace")

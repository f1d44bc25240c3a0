"""The `alkajit` command. Results go to standard output, and messages to standard error."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from alkajit import __version__
from alkajit.api.options import read_arch
from alkajit.codegen.gpu import kernels
from alkajit.codegen.ptx import nvptx
from alkajit.dispatch.dispatcher import Dispatcher
from alkajit.egraph.speed import Speed
from alkajit.errors import AlkajitError, UnboundSymbolError, UnsupportedError
from alkajit.frontend.text.factoring import factor_polynomials
from alkajit.frontend.text.parser import Parsed, parse
from alkajit.frontend.text.tokens import Source
from alkajit.ir.routine import Routine
from alkajit.optimize import OptimizeOptions, optimize
from alkajit.planning.specialization import specializer
from alkajit.runtime.cache import disk
from alkajit.runtime.cache.parts import compile_parts
from alkajit.runtime.options import MATH_MODES, read_device
from alkajit.support import locks, progress
from . import doctor, inputs

_OPTION = re.compile(r"-[oh]?|--.*", re.DOTALL)
_ROWS_PER_WRITE = 10_000
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}  # of the output files that are text


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if sys.stdout is None:
        sys.exit("alkajit: standard output is closed")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the terminal may lack a name's characters
    options = _read_command_line(sys.argv[1:] if argv is None else argv)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (AlkajitError, OSError, MemoryError) as error:
        _report(f"alkajit: {str(error) or 'out of memory'}")
        return 1


def _read_command_line(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("alkajit", description="Compile formulas to GPU kernels or SIMD code.")
    parser.add_argument("--version", action="version", version=f"alkajit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser

    ptx = command("ptx", "Print the PTX of a kernel alkajit_eval(out, in, n).", _ptx)
    ptx.add_argument("args", nargs="*", metavar="EXPR", help="one per output")
    ptx.add_argument("--vars", metavar="x,y", help="the inputs in order (default: all names, sorted)")
    ptx.add_argument("--arch", help="such as sm_90 (default: this machine's GPU, or else sm_75)")
    ptx.add_argument("--emit", choices=("ptx", "llvm"), default="ptx")
    evaluate = command("eval", "Evaluate expressions: one line per point, one column per expression.", _eval)
    evaluate.add_argument(
        "args", nargs="*", metavar="EXPR|NAME=VALUE", help="VALUE is a number, START:STOP:COUNT or FILE.npy"
    )
    evaluate.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    improve = command("improve", "Print equal expressions that lose fewer bits on a domain.", _improve)
    improve.add_argument("args", nargs="*", metavar="EXPR|NAME=RANGE", help="RANGE is LOW:HIGH or a number")
    for subparser in (ptx, evaluate, improve):
        subparser.add_argument("--file", help="read one expression per line; - is standard input")
    for subparser, written in ((ptx, "the code"), (evaluate, "text (.csv, .tsv, .txt) or else a .npy array")):
        subparser.add_argument("--dtype", choices=("float64", "float32"))
        subparser.add_argument("--math", choices=MATH_MODES, default="safe")
        subparser.add_argument("-o", "--output", metavar="FILE", help=f"write {written} to this file")
    command("doctor", "Report what was found, and how to mend what was not.", lambda _: doctor.report())
    cache = command("cache", "Describe or empty the disk cache of compiled kernels.", _cache)
    cache.add_argument("action", nargs="?", choices=("info", "clear"), default="info")

    if not argv or argv[0] not in commands.choices:
        parser.parse_args(argv)  # prints help, the version or an error, and exits
    options = commands.choices[argv[0]].parse_intermixed_args(_escaped(argv[1:]))
    for name, value in vars(options).items():
        if isinstance(value, str):
            setattr(options, name, _unescaped(value))
    options.args = [_unescaped(arg) for arg in getattr(options, "args", ())]
    return options


def _escaped(args: Sequence[str]) -> list[str]:
    """Put a space before "-x**2", which argparse would take for an option. After --, nothing is an option."""
    end = args.index("--") if "--" in args else len(args)
    return [
        f" {arg}" if arg.startswith("-") and (number > end or not _OPTION.fullmatch(arg)) else arg
        for number, arg in enumerate(args)
        if number != end
    ]


def _unescaped(arg: str) -> str:
    return arg[1:] if arg.startswith(" -") else arg


def _ptx(options: argparse.Namespace) -> int:
    variables = None if options.vars is None else inputs.read_variable_list(options.vars)
    parsed = _parse(inputs.read_sources(options.args, options.file), variables, options.math)
    dtype = np.dtype(options.dtype or "float64")
    program = optimize(parsed.program, OptimizeOptions(options.math, dtype), Speed())
    capability = read_arch(options.arch)
    kernel = kernels.flat_kernel(program, dtype, capability)
    compiled = nvptx.compile_ptx(kernel, capability, keep_llvm_ir=options.emit == "llvm", run=compile_parts)
    code = compiled.llvm_ir or compiled.ptx
    if variables is None:
        _report(f"inputs, in order: {', '.join(parsed.variables) or 'none'}")
    if options.output in (None, "-"):
        sys.stdout.write(code)
    else:
        Path(options.output).write_text(code, encoding="utf-8")
    return 0


def _eval(options: argparse.Namespace) -> int:
    texts, values = inputs.split_assignments(options.args, inputs.read_value)
    parsed = _parse(inputs.read_sources(texts, options.file), list(values), options.math)
    dtype = np.dtype(options.dtype) if options.dtype else None

    def lower(complex_arguments: frozenset[int]) -> Routine:
        if complex_arguments:
            name = parsed.variables[min(complex_arguments)]
            raise UnsupportedError(
                f"{name} is complex", "Pass its two parts as two variables, or use lambdify."
            )
        return Routine.plain(parsed.program)

    device = read_device(options.device)
    dispatcher = Dispatcher(specializer(lower, options.math, Speed()), parsed.variables, device, dtype)
    with progress.reporting(bool(sys.stderr and sys.stderr.isatty())):
        results = dispatcher.run(list(values.values()))
    if options.output in (None, "-"):
        _write_rows(sys.stdout, results, " ")
    elif separator := _SEPARATORS.get(Path(options.output).suffix.lower()):
        with open(options.output, "w", encoding="ascii") as text:
            _write_rows(text, results, separator)
    else:
        array = results[0] if len(results) == 1 else np.stack(results)
        with open(options.output, "wb") as file:  # given a name, NumPy would add a suffix to it
            np.save(file, array)
    return 0


def _write_rows(file: TextIO, results: Sequence[Any], separator: str) -> None:
    """Write a line for each point, with a column for each result."""
    columns = [np.ravel(result) for result in results]
    for start in range(0, columns[0].size, _ROWS_PER_WRITE):
        # NumPy's text is the shortest that reads back to the same value.
        cells = [column[start : start + _ROWS_PER_WRITE].astype(str) for column in columns]
        file.write("".join(separator.join(row) + "\n" for row in zip(*cells, strict=True)))


def _improve(options: argparse.Namespace) -> int:
    with locks.IMPORT:  # the other commands do not need it
        from alkajit.accuracy.text import improved_text

    texts, domain = inputs.split_assignments(options.args, inputs.read_range)
    sources = inputs.read_sources(texts, options.file)
    try:
        _parse(sources, list(domain))
    except UnboundSymbolError as error:
        problem = error.args[0].replace("is not among the variables", "has no range")
        remedy = re.sub(r"^Add (.+?) to the variables", r"Give it one, as in \1=1:10", error.remediation)
        raise UnboundSymbolError(problem, remedy) from None
    # All first, so that after an error no line stands for another expression.
    results = [improved_text(source, domain) for source in sources]
    for source, (formula, errors) in zip(sources, results, strict=True):
        print(formula, flush=True)
        _report(f"{source.origin}: {errors}")
    return 0


def _cache(options: argparse.Namespace) -> int:
    if options.action == "clear":
        disk.trim(0)
    print(disk.summary())
    return 0


def _parse(sources: Sequence[Source], variables: Sequence[str] | None, math: str = "strict") -> Parsed:
    parsed = parse(sources, variables)
    if "E" in parsed.constants:
        _report("E is read as Euler's number. To make it a variable, name it with the other variables.")
    return parsed if math == "strict" else parsed._replace(program=factor_polynomials(parsed.program))


def _report(message: str) -> None:
    print(message, file=sys.stderr)

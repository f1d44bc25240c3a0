"""Random and damaged text gives the command line's right value, or a clear error.

`--rounds 100` makes each test a hundred times as long.
"""

import ast
import contextlib
import operator
import random
import re

import mpmath
import pytest

POINT = {"x": 0.7, "y": -2.25, "θ₁": 13.0}
VALUES = [f"{name}={value}" for name, value in POINT.items()]
SPELLINGS = {"+": "+", "-": "-−–", "*": "*×·⋅", "/": "/÷"}
SPACES = ["", "", " ", "\t", "\u00a0", "\u200b"]
NUMBERS = ["0", "1", "2", "3", "007", ".5", "2.", "0.1", "1e-3", "2.5E+2", "1e−2", "3." + "3" * 60]
EXTREMES = ["9" * 300, *re.split(" ", "1e308 1e309 5e-324 1e-9999 9^9^9 exp(-1e308) 2^1023 -1e300 0^0")]
NOISE = [
    *"xy019.eE+-*/^(),²⁻ π√#<>=&|~_'[\\\0\n\u0301\u202e\udc80٣ｘ😀",
    "**",
    "True",
    "Piecewise((",
    "9e307",
]
NAMES = """sin cos tan cot sec asin acos atan acot sinh cosh tanh asinh acosh atanh exp expm1 ln log1p log10
sqrt erf erfc gamma factorial floor ceil frac sign sinc fabs"""
UNARY = {name: getattr(mpmath, name) for name in NAMES.split()}
BINARY = {"atan2": mpmath.atan2, "hypot": mpmath.hypot, "min": min, "max": max}
BINARY |= {
    "log": lambda x, base: mpmath.ln(x) / mpmath.ln(base or 1),
    "Mod": operator.mod,
    "pow": mpmath.power,
}
OPERATORS = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.Pow: mpmath.power, ast.USub: operator.neg, ast.UAdd: operator.pos},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Invert: operator.not_},
}


def formula(rng, depth, numbers=NUMBERS):
    def part():
        return rng.choice(SPACES) + formula(rng, depth - rng.randint(1, 2), numbers) + rng.choice(SPACES)

    def comparison():
        return f"({part()}{rng.choice(['<', '<=', '>', '≥'])}{part()})"

    def condition():
        return comparison() + rng.choice(["&", "|", "&~"]) + comparison()

    if depth <= 0:
        return rng.choice(rng.choice([[*POINT, "x", "π", "E"], numbers]))
    forms = [
        *[lambda: part() + rng.choice(rng.choice(list(SPELLINGS.values()))) + part()] * 5,
        *[lambda: f"{rng.choice([*UNARY, '√'])}({part()})"] * 3,
        lambda: f"{rng.choice(list(BINARY))}({part()},{part()})",
        lambda: f"({part()})",
        lambda: rng.choice("-−+") + part(),
        lambda: f"({part()}){rng.choice(['^', '**'])}{part()}",
        lambda: f"(({part()}){rng.choice(['²', '³', '⁻¹', '¹⁰'])})",
        lambda: f"Piecewise(({part()}, {condition()}), ({part()}, True))",
    ]
    return rng.choice(forms)()


def damaged(rng, text):
    start = rng.randrange(len(text))
    stop = start + rng.choice([0, 1, 1, 3])
    return text[:start] + rng.choice(["", rng.choice(NOISE), text[start:stop] * 2]) + text[stop:]


class NoVerdict(Exception):
    """A step is not real, is outside float64's range, or is not written as Python would write it."""


def as_python(text):
    text = text.partition("#")[0]
    for sign, spellings in {**SPELLINGS, " ": "\t\n\u00a0\u200b"}.items():
        text = re.sub(f"[{re.escape(spellings)}]", sign, text)
    for written, meant in {"^": "**", "≥": ">=", "√": " sqrt", "π": "pi", "θ₁": "theta"}.items():
        text = text.replace(written, meant)
    plain = str.maketrans("⁰¹²³⁻", "0123-")
    text = re.sub("⁻?[⁰¹²³]+", lambda power: f"**{power[0].translate(plain)}", text).replace("⁻", "-")
    return re.sub(r"(?<![\w.])(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", r"'\g<0>'", text).strip()


def worked_out(node, jitter):
    """By Python's grammar and mpmath, with each step disturbed as rounding might disturb it."""
    match node:
        case ast.Constant(True):
            return True
        case ast.Constant(str(digits)):
            value = mpmath.mpf(re.sub(r"^\.", "0.", digits))
        case ast.Name(name):
            return (
                +mpmath.mpf({**POINT, "theta": POINT["θ₁"], "pi": mpmath.pi, "E": mpmath.e}[name]) * jitter()
            )
        case ast.Call(ast.Name("Piecewise"), pieces):
            pairs = [[worked_out(part, jitter) for part in piece.elts] for piece in pieces]
            value = next((value for value, holds in pairs if holds), None)
        case ast.Call(ast.Name(name), operands):
            value = (UNARY | BINARY)[name](*(worked_out(operand, jitter) for operand in operands))
        case ast.UnaryOp(op, operand):
            value = OPERATORS[type(op)](worked_out(operand, jitter))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            value = OPERATORS[type(op)](worked_out(left, jitter), worked_out(right, jitter))
        case _:
            raise NoVerdict
    if isinstance(value, bool):
        return value
    if not isinstance(value, mpmath.mpf) or not (value == 0 or 1e-100 < abs(value) < 1e100):
        raise NoVerdict
    return value * jitter()


def exact(text):
    """None unless float64 is sure to come near it."""
    rng = random.Random(0)
    failures = NoVerdict, ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError
    with contextlib.suppress(*failures), mpmath.workprec(400):  # so that cot(pi) is too large
        tree = ast.parse(as_python(text), mode="eval").body
        value = worked_out(tree, lambda: 1)
        others = [worked_out(tree, lambda: 1 + mpmath.mpf(rng.uniform(-1, 1)) / 2**50) for _ in range(12)]
        if all(abs(other - value) <= abs(value) / 10**11 for other in others):
            return float(value)
    return None


def outcome(result):
    """The printed values, or None after an error that names its cause and a remedy."""
    status, out, err = result
    if status:
        assert (status, out) == (1, "")
        assert re.fullmatch(r"alkajit: \[E-[A-Z]+-\d+\] .+(\n.+)+\n", err)
        return None
    return list(map(float, out.split()))


def check(cli, text, is_well_formed=False):
    """Whether there was a value to compare."""
    got = outcome(cli("eval", "--math", "strict", "--device", "cpu", *VALUES, "--", text))
    expected = exact(text) if is_well_formed or (got and len(got) == 1) else None
    if expected is not None:
        assert got == [pytest.approx(expected, rel=1e-9, abs=0)], ascii(text)
    return expected is not None


@pytest.mark.slow
def test_formulas_of_the_grammar(cli, rounds):
    rngs = map(random.Random, range(50 * rounds))
    assert sum(check(cli, formula(rng, rng.randint(2, 5)), True) for rng in rngs) > 20 * rounds


@pytest.mark.slow
def test_damaged_formulas(cli, rounds):
    rngs = map(random.Random, range(200 * rounds))
    assert sum(check(cli, damaged(rng, formula(rng, 3))) for rng in rngs) > 10 * rounds


@pytest.mark.slow
def test_extreme_numbers(cli, rounds):
    for rng in map(random.Random, range(60 * rounds)):
        check(cli, formula(rng, rng.randint(1, 3), EXTREMES))


def test_damaged_files(cli, rounds, tmp_path):
    """Each is read as the text that its bytes spell, or refused."""
    compared = 0
    for rng in map(random.Random, range(80 * rounds)):
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        data = bytearray(f"{formula(rng, 2)} # é\r\n".encode(encoding))
        place = rng.randrange(len(data))
        data[place : place + rng.choice([0, 1, 1, 99])] = rng.randbytes(rng.choice([0, 1, 1, 2]))
        (tmp_path / "model.txt").write_bytes(data)
        got = outcome(cli("eval", "--math", "strict", "--device", "cpu", "--file", "model.txt", *VALUES))
        with contextlib.suppress(UnicodeError):
            if got and (expected := exact(data.decode(encoding).splitlines()[0])) is not None:
                assert got[0] == pytest.approx(expected, rel=1e-9, abs=0), data
                compared += 1
    assert compared > rounds


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("(", ")", 0.7),
        ("+-", "", 0.7),
        ("abs(", ")", 0.7),
        ("", "+1-1", 0.7),
        ("1^", "", 1),
        ("min(1,", ")", 0.7),
        ("Piecewise((0, 1<0), (", ", True))", 0.7),
        ("(", "", None),
        ("", ")", None),
        ("", "\u0301" * 9, None),
    ],
    ids=range(10),
)
def test_nesting_and_chains_pass_pythons_stack(before, after, expected, cli):
    got = outcome(cli("eval", before * 1100 + "x" + after * 1100, "--device", "cpu", *VALUES))
    assert got == (expected and [pytest.approx(expected)])

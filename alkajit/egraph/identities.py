"""Identities of real numbers, written as text, and the rules by which signs spread."""

import functools
from enum import IntFlag
from typing import NamedTuple

from alkajit.frontend.text.parser import parse
from alkajit.frontend.text.tokens import Source
from alkajit.ir import Builder, Constant, Op
from .bytecode import Rewrite


class Fact(IntFlag):
    """What holds for a class wherever it has a real value."""

    NONNEGATIVE = 1
    NONPOSITIVE = 2
    NONZERO = 4
    CONSTANT = 8
    POSITIVE = NONNEGATIVE | NONZERO
    NEGATIVE = NONPOSITIVE | NONZERO

    @classmethod
    def of(cls, constant: Constant) -> "Fact":
        """Of a finite one."""
        if not constant.mantissa:
            return cls.CONSTANT | cls.NONNEGATIVE | cls.NONPOSITIVE
        return cls.CONSTANT | (cls.NEGATIVE if constant.negative else cls.POSITIVE)


_FACTS = {
    "> 0": Fact.POSITIVE,
    ">= 0": Fact.NONNEGATIVE,
    "< 0": Fact.NEGATIVE,
    "<= 0": Fact.NONPOSITIVE,
    "!= 0": Fact.NONZERO,
    "constant": Fact.CONSTANT,
}


class _Literal(Builder):
    """It leaves -(-a) as it is."""

    def _reduce(self, *operation: object) -> None:
        return None


class Identity(NamedTuple):
    """The sides are in the command line's syntax. `when` is like "a > 0, b != 0, k constant".

    In place of a right side, a fact such as ">= 0" says what holds for the left.
    """

    name: str
    left: str
    right: str
    when: str = ""

    @property
    def guards(self) -> dict[str, Fact]:
        found: dict[str, Fact] = {}
        for name, _, fact in (guard.strip().partition(" ") for guard in self.when.split(",") if guard):
            found[name] = found.get(name, Fact(0)) | _FACTS[fact]
        return found

    @functools.cache  # noqa: B019  # the tables of identities last for ever anyway
    def rewrite(self) -> Rewrite:
        notes = _FACTS.get(self.right, 0)
        sources = [Source(text, self.name) for text in ([self.left] if notes else [self.left, self.right])]
        program, variables, _ = parse(sources, builder=_Literal())
        inputs = {variables[node.number]: at for at, node in enumerate(program.nodes) if node.op is Op.INPUT}
        terms = [
            (None if node.op is Op.INPUT else node._replace(args=()), node.args) for node in program.nodes
        ]
        guards = {inputs[name]: int(fact) for name, fact in self.guards.items()}
        return Rewrite(
            self.name, terms, program.outputs[0], None if notes else program.outputs[1], guards, notes
        )


def _signs(*rows: tuple[str, str, str]) -> tuple[Identity, ...]:
    return tuple(Identity(f"{left} {fact} if {when}", left, fact, when) for left, fact, when in rows)


SIGNS = _signs(
    ("-a", ">= 0", "a <= 0"),
    ("-a", "<= 0", "a >= 0"),
    ("-a", "!= 0", "a != 0"),
    ("a + b", ">= 0", "a >= 0, b >= 0"),
    ("a + b", "<= 0", "a <= 0, b <= 0"),
    ("a + b", "> 0", "a > 0, b >= 0"),
    ("a + b", "< 0", "a < 0, b <= 0"),
    *(
        row
        for product in ("a*b", "a/b")
        for row in [
            (product, ">= 0", "a >= 0, b >= 0"),
            (product, ">= 0", "a <= 0, b <= 0"),
            (product, "<= 0", "a >= 0, b <= 0"),
            (product, "!= 0", "a != 0, b != 0"),
        ]
    ),
    ("a/b", "<= 0", "a <= 0, b >= 0"),
    ("a^b", "> 0", "a > 0"),
    *((left, ">= 0", "") for left in ("a*a", "abs(a)", "sqrt(a)", "hypot(a, b)")),
    *((left, "> 0", "") for left in ("exp(a)", "cosh(a)", "erfc(a)")),
    *((left, "!= 0", "a != 0") for left in ("abs(a)", "sqrt(a)")),
    *(
        (f"{odd}(a)", fact, f"a {fact}")
        for odd in ("expm1", "log1p", "sinh", "tanh", "atan")
        for fact in (">= 0", "<= 0", "!= 0")
    ),
)

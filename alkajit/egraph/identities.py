"""Identities of real numbers, written as text, and the rules that propagate signs."""

import functools
from enum import IntFlag
from typing import NamedTuple

from alkajit.frontend.text.parser import parse
from alkajit.frontend.text.tokens import Source
from alkajit.ir import Builder, Constant, Op
from .bytecode import Rewrite


class Fact(IntFlag):
    """What is known of an e-class: its sign, or that it is constant. It holds wherever the value is real."""

    NONNEGATIVE = 1
    NONPOSITIVE = 2
    NONZERO = 4
    CONSTANT = 8
    POSITIVE = NONNEGATIVE | NONZERO
    NEGATIVE = NONPOSITIVE | NONZERO

    @classmethod
    def of(cls, constant: Constant) -> "Fact":
        """Return the facts of a finite constant."""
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
    """A builder that does not simplify, so that a pattern such as -(-a) stays as written."""

    def _simplify(self, *operation: object) -> None:
        return None


class Identity(NamedTuple):
    """A rewrite rule whose sides are in the command line's syntax. `when` is like "a > 0, k constant".

    If `right` is a fact such as ">= 0", the rule deduces that fact for the left side.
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
        facts = _FACTS.get(self.right, 0)
        sources = [Source(text, self.name) for text in ([self.left] if facts else [self.left, self.right])]
        program, variables, _ = parse(sources, builder=_Literal())
        inputs = {variables[node.number]: at for at, node in enumerate(program.nodes) if node.op is Op.INPUT}
        terms = [(None if n.op is Op.INPUT else n._replace(args=()), n.args) for n in program.nodes]
        guards = {inputs[name]: int(fact) for name, fact in self.guards.items()}
        right = None if facts else program.outputs[1]
        return Rewrite(self.name, terms, program.outputs[0], right, guards, facts)


def identities(*entries: tuple[str, ...]) -> tuple[Identity, ...]:
    """Build identities, each named by its text, from (left, right) or (left, right, when)."""
    return tuple(Identity(" | ".join(entry), *entry) for entry in entries)


SIGNS = identities(
    ("-a", ">= 0", "a <= 0"),
    ("-a", "<= 0", "a >= 0"),
    ("-a", "!= 0", "a != 0"),
    ("a + b", ">= 0", "a >= 0, b >= 0"),
    ("a + b", "<= 0", "a <= 0, b <= 0"),
    ("a + b", "> 0", "a > 0, b >= 0"),
    ("a + b", "< 0", "a < 0, b <= 0"),
    *(
        rule
        for product in ("a*b", "a/b")
        for rule in [
            (product, ">= 0", "a >= 0, b >= 0"),
            (product, ">= 0", "a <= 0, b <= 0"),
            (product, "<= 0", "a >= 0, b <= 0"),
            (product, "!= 0", "a != 0, b != 0"),
        ]
    ),
    ("a/b", "<= 0", "a <= 0, b >= 0"),
    ("a^b", "> 0", "a > 0"),
    *((left, ">= 0") for left in ("a*a", "abs(a)", "sqrt(a)", "hypot(a, b)")),
    *((left, "> 0") for left in ("exp(a)", "cosh(a)", "erfc(a)")),
    *((left, "!= 0", "a != 0") for left in ("abs(a)", "sqrt(a)")),
    *(
        (f"{odd}(a)", fact, f"a {fact}")
        for odd in ("expm1", "log1p", "sinh", "tanh", "atan")
        for fact in (">= 0", "<= 0", "!= 0")
    ),
)

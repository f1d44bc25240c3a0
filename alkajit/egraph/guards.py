"""The facts that a `Rule`'s guards may test, all derived from SymPy's assumptions."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import sympy as sp

from alkajit.errors import ArgumentTypeError, ArgumentValueError
from alkajit.frontend.reading.sympy_dag import described
from .bytecode import Rewrite

_ASSUMPTIONS = "finite", "real", "nonnegative", "nonpositive", "rational", "integer", "even", "odd"
# By bit: an assumption, and the answer that sets the bit.
_BITS = [*((name, True) for name in _ASSUMPTIONS), ("zero", False)]
_PREDICATES = [name for name, _ in _BITS] + ["positive", "negative", "nonzero"]
_RELATIONS: dict[type, dict[str, bool]] = {
    sp.StrictGreaterThan: {"positive": True},
    sp.GreaterThan: {"nonnegative": True},
    sp.StrictLessThan: {"negative": True},
    sp.LessThan: {"nonpositive": True},
    sp.Ne: {"zero": False},
    sp.Eq: {"zero": True},
}
# Assumptions on dummy operands, from which SymPy tells how facts propagate through an operator.
_SAMPLES: list[dict[str, bool]] = [
    {},
    *({name: True} for name in ("real", "positive", "nonnegative", "negative", "nonpositive", "integer")),
    {"finite": True, "zero": False},
    {"positive": True, "even": True},
]
# SymPy is sometimes wrong, claiming that atan(n) is never 0. So its answers are checked on these values.
_WITNESSES = [*map(sp.Integer, (0, 1, -1, 2, -2)), sp.S.Half, -sp.S.Half, sp.I]
_REMEDY = (
    "Compare a Wild with 0, as in `a > 0` or `Ne(a, 0)`, or use one of "
    f"{', '.join(f'Q.{name}' for name in _PREDICATES)}. Join conditions with &."
)


def facts_of(expr: Any, holding: bool = True) -> int:
    """Return the bits of the facts that SymPy knows to hold, or with `holding=False` knows not to hold."""
    answers = (getattr(expr, f"is_{name}", None) is (answer == holding) for name, answer in _BITS)
    return sum(1 << bit for bit, is_known in enumerate(answers) if is_known)


def read_guards(when: Any) -> Iterator[tuple[sp.Wild, int]]:
    """Check a rule's `when`, and yield each condition as a variable and the facts that it needs."""
    for condition in when if isinstance(when, list | tuple) else [when]:
        if condition is None or condition is True or condition is sp.true:
            continue
        if not isinstance(condition, sp.Basic):
            raise ArgumentTypeError(f"a rule's condition is of type {type(condition).__name__}", _REMEDY)
        yield from map(_read_guard, sp.And.make_args(condition))


def _read_guard(condition: Any) -> tuple[sp.Wild, int]:
    subject, assumed = None, {}
    if isinstance(condition, sp.AppliedPredicate) and condition.function.name in _PREDICATES:
        subject, assumed = condition.arguments[0], {condition.function.name: True}
    elif type(condition) in _RELATIONS:
        oriented = condition if isinstance(condition.lhs, sp.Wild) else condition.reversed
        if oriented.rhs.is_Number and oriented.rhs.is_zero:
            subject, assumed = oriented.lhs, _RELATIONS[type(oriented)]
    if not isinstance(subject, sp.Wild):
        raise ArgumentValueError(f"a rule cannot have the condition {described(condition)}", _REMEDY)
    return subject, facts_of(sp.Dummy(**assumed))


@functools.lru_cache(maxsize=1024, typed=True)
def deductions(head: Any, arity: int) -> list[Rewrite]:
    """Derive from SymPy's assumptions the rules that infer a term's facts from those of its operands."""
    if not arity:
        return [Rewrite("facts", [(head, ())], 0, None, {}, facts)] if (facts := facts_of(head.expr)) else []
    is_function = arity == 1 and isinstance(head, sp.FunctionClass) and issubclass(head, sp.Expr)
    if not is_function and head not in (sp.Add, sp.Mul, sp.Pow):
        return []
    terms = [*[(None, ())] * arity, (head, range(arity))]
    found: list[Rewrite] = []
    for samples in itertools.product(_SAMPLES, repeat=arity):
        operands = [sp.Dummy(**sample) for sample in samples]
        guards = dict(enumerate(map(facts_of, operands)))
        facts = _facts_of_call(head, *operands)[0]
        fitting = ([w for w in _WITNESSES if facts_of(w) & needed == needed] for needed in guards.values())
        for witnesses in itertools.product(*fitting) if facts else ():
            facts &= ~_facts_of_call(head, *witnesses)[1]
        for earlier in found:
            if all(needed & guards[at] == needed for at, needed in earlier.guards.items()):
                facts &= ~earlier.facts
        if facts:
            found.append(Rewrite("facts", terms, arity, None, guards, facts))
    return found


@functools.lru_cache(maxsize=4096)
def _facts_of_call(head: Any, *operands: Any) -> tuple[int, int]:
    """Return the facts that hold for head(*operands), and those that are known not to."""
    try:
        value = head(*operands)
    except (ArithmeticError, TypeError, ValueError):  # the function takes no such argument
        return 0, -1
    return facts_of(value), -1 if value is sp.nan else facts_of(value, holding=False)

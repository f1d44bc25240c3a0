"""Removes functions that change nothing: those that undo each other, say, or `abs` of a positive value."""

from collections.abc import Callable

from alkajit.ir import Op, Program, Term
from alkajit.ir.analysis.sensitivity import ranges_of
from .rewriting import Replacements, apply_replacements

# (outer op, inner op) -> (whether its operand must be nonnegative, replacement). MUL stands for a square.
_IDENTITIES: dict[tuple[Op, Op], tuple[bool, Callable[..., Term]]] = {
    (Op.MUL, Op.HYPOT): (False, lambda a, b: a * a + b * b),
    (Op.MUL, Op.ABS): (False, lambda a: a * a),
    (Op.MUL, Op.SQRT): (True, abs),
    (Op.SQRT, Op.MUL): (False, lambda a, _: abs(a)),
    (Op.LOG, Op.EXP): (False, lambda a: a),
    (Op.EXP, Op.LOG): (True, abs),
}
_TRIGGERS = frozenset(op for pair in _IDENTITIES for op in pair) - {Op.MUL}
# These are NaN only where their operand is.
_TOTAL = frozenset({Op.NEG, Op.EXP, Op.EXPM1, Op.SINH, Op.COSH, Op.TANH, Op.ATAN, Op.ERF, Op.ERFC})


def apply_identities(program: Program) -> Program:
    if program.by_op.keys().isdisjoint(_TRIGGERS):
        return program
    nodes, ranges, replacements = program.nodes, ranges_of(program), Replacements()
    squares = [at for at in program.positions(Op.MUL) if nodes[at].args[0] == nodes[at].args[1]]
    for position in [*squares, *program.positions(Op.SQRT, Op.LOG, Op.EXP)]:
        inner = nodes[nodes[position].args[0]]
        if identity := _IDENTITIES.get((nodes[position].op, inner.op)):
            needs_sign, result = identity
            is_product = inner.op is Op.MUL and inner.args[0] != inner.args[1]
            if not is_product and (not needs_sign or ranges[inner.args[0]].low >= 0):
                replacements[position] = result, inner.args
    for position in program.positions(Op.ABS):
        if ranges[nodes[position].args[0]].low > 0:
            replacements[position] = lambda a: a, nodes[position].args
    return apply_replacements(program, replacements)


def skip_tested_calls(program: Program) -> Program:
    """Leave out the calls that are only tested for NaN, as the value is in a Jacobian or a Hessian."""
    nodes, replacements = program.nodes, Replacements()
    for position in program.positions(Op.IS_NUMBER):
        (tested,), has_call = nodes[position].args, False
        while nodes[tested].op in _TOTAL and program.use_counts[tested] == 1:
            (tested,), has_call = nodes[tested].args, has_call or nodes[tested].op.spec.is_call
        if nodes[tested].op is Op.LOG and program.use_counts[tested] == 1:
            replacements[position] = lambda x: x.apply(Op.IS_NUMBER) & ~x.below(0), nodes[tested].args
        elif has_call:
            replacements[position] = lambda x: x.apply(Op.IS_NUMBER), [tested]
    return apply_replacements(program, replacements)

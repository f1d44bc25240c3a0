"""Checks that a program is well formed. The tests run it at every checkpoint; the compiler never does."""

from collections.abc import Iterator

from .checkpoints import Phase
from .constants import Constant
from .loops import Loop
from .ops import Kind, Op
from .program import AddFlag, DerivativeRule, MathFlag, Node, Program

_REALS = (Kind.REAL, Kind.DOUBLE)
_OUTPUT_KINDS = {Phase.HOST_CHECKS: (Kind.REAL, Kind.INT), Phase.HOISTED: (*_REALS, Kind.BOOL)}
_NUMBERED = (Op.INPUT, Op.COUNTER, Op.CARRIED, Op.RESULT, Op.PLACEHOLDER)
# The kinds of the operands, for the structural operations that take a fixed number.
_OPERANDS: dict[Op, tuple[Kind, ...]] = {
    **dict.fromkeys([Op.INPUT, Op.CONST, Op.CONSTANTS, Op.SCALARS, Op.COUNTING_LIMIT, Op.COUNTER], ()),
    Op.CARRIED: (Kind.INT,),
    Op.RESULT: (Kind.LOOP,),
}
_RESULTS = {Op.INPUT: (*_REALS, Kind.TABLE), Op.CONST: (*_REALS, Kind.BOOL, Kind.INT)}
_FUNCTIONS = frozenset(op for op in Op if op.spec.is_function) - {Op.CONVERT}

Problem = tuple[int, str]  # a node's position, and the rule that it breaks


class InvalidProgram(AssertionError):
    """A program breaks a rule of the IR, which is always a fault in the compiler."""


def verify(program: Program, phase: Phase = Phase.SOURCE, producer: str = "") -> None:
    """Raise `InvalidProgram` at the first broken rule, naming the node and the pass that made the program."""
    subject, nodes = f"invalid IR after {producer}" if producer else "invalid IR", program.nodes
    if not all(0 <= output < len(nodes) for output in program.outputs):
        raise InvalidProgram(f"{subject}: each output must be a node, but they are {program.outputs}")
    # Each check may rely on those before it.
    for check in (_node_problems, _interface_problems, _loop_problems, _dead_nodes):
        for position, rule in check(program, phase):
            raise InvalidProgram(f"{subject}: %{position} = {nodes[position]}: {rule}")


def _node_problems(program: Program, phase: Phase) -> Iterator[Problem]:
    """Check the order of the nodes, and each one's kinds and payload."""
    kinds: list[Kind] = []
    allows_double = phase in (Phase.MIXED, Phase.HOISTED)
    for position, node in enumerate(program.nodes):
        op, args, value, kind = node
        if args and not 0 <= min(args) <= max(args) < position:
            yield position, "operands must come before their user"
        operands = tuple([kinds[arg] for arg in args])
        kinds.append(kind)
        is_plain = op in _FUNCTIONS and value is None
        if is_plain and operands == op.spec.operands and kind is op.spec.result:
            continue  # a fast path for most nodes
        if not allows_double and (kind is Kind.DOUBLE or op is Op.CONVERT):
            yield position, "only the mixed-precision pass may introduce DOUBLE values"
        if op in (Op.CUSTOM_DERIVATIVE, Op.PLACEHOLDER) and phase is not Phase.SOURCE:
            yield position, "custom derivatives must be removed before optimisation"
        results = _RESULTS.get(op) or (_REALS if op.spec.result is Kind.REAL else (op.spec.result,))
        if kind not in results:
            yield position, f"the result must be {_names(results, ' or ')}, not {kind.name}"
        if operands != (expected := _operand_kinds(node, operands)):
            yield position, f"the operands must be ({_names(expected)}), not ({_names(operands)})"
        if rule := _payload_problem(node):
            yield position, rule


def _operand_kinds(node: Node, found: tuple[Kind, ...]) -> tuple[Kind, ...]:
    """The kinds that a node's operands must have. The actual ones, `found`, fix any free arity or width."""
    op = node.op
    precision = node.kind if node.kind in _REALS else Kind.DOUBLE if Kind.DOUBLE in found else Kind.REAL
    if op in _OPERANDS:
        return _OPERANDS[op]
    if op is Op.CONVERT:
        return (Kind.REAL if precision is Kind.DOUBLE else Kind.DOUBLE,)
    if op is Op.LOOKUP:
        return (Kind.TABLE, *[Kind.INDEX if Kind.INDEX in found else Kind.INT] * max(len(found) - 1, 1))
    if op is Op.CUSTOM_DERIVATIVE:
        return (precision,) * max(len(found), 2)
    if op is Op.PLACEHOLDER:
        return (precision,) * max(len(found), 1)
    if op is Op.LOOP:
        loop = Loop.of(found if len(found) >= 4 else [precision] * 4)  # it needs at least one slot
        values = [precision] * len(loop.slots)
        return Loop(Kind.INT, Kind.INT, values, values, loop.condition and Kind.BOOL).operands
    return tuple(precision if kind is Kind.REAL else kind for kind in op.spec.operands)


def _payload_problem(node: Node) -> str | None:
    op, args, value, kind = node
    if op in _NUMBERED:
        return None if type(value) is int and value >= 0 else "the payload must be a number from 0"
    if op is Op.CONST:
        if not isinstance(value, Constant):
            return "the payload must be a constant"
        if kind is Kind.BOOL and value not in (Constant.of(0), Constant.of(1)):
            return "a BOOL constant must be 0 or 1"
        return "an INT constant must be finite" if kind is Kind.INT and not value.is_finite else None
    if op is Op.CONSTANTS:
        is_table = type(value) is tuple and value and all(isinstance(entry, Constant) for entry in value)
        return None if is_table else "the payload must be one or more constants"
    if op is Op.SCALARS:
        is_table = type(value) is tuple and value and all(type(entry) is int for entry in value)
        return None if is_table else "the payload must be one or more places"
    if op is Op.CUSTOM_DERIVATIVE:
        is_rule = isinstance(value, DerivativeRule) and set(value.negated) <= set(range(len(args) - 1))
        return None if is_rule else "the payload must be a derivative rule for these operands"
    is_flag = op.spec.is_function and isinstance(value, AddFlag if op is Op.ADD else MathFlag)
    return None if value is None or is_flag else "the operation takes no such payload"


def _interface_problems(program: Program, phase: Phase) -> Iterator[Problem]:
    """Check the inputs, the look-ups in tables, and the outputs."""
    nodes, inputs, axes = program.nodes, set[int](), dict[int, int]()
    for position, node in enumerate(nodes):
        if node.op is Op.INPUT:
            if node.number >= program.n_inputs:
                yield position, f"the program has only {program.n_inputs} inputs"
            if node.number in inputs:
                yield position, "an input must have only one node"
            inputs.add(node.number)
        elif node.op is Op.LOOKUP:
            table, *indices = node.args
            count = axes.setdefault(table, len(indices) if nodes[table].op is Op.INPUT else 1)
            if len(indices) != count:
                yield position, f"a look-up needs one index for each of its table's {count} axes"
    legal = _OUTPUT_KINDS.get(phase, (Kind.REAL, Kind.BOOL))
    for output in program.outputs:
        if nodes[output].kind not in legal:
            yield output, f"an output must be {_names(legal, ' or ')}"


def _loop_problems(program: Program, phase: Phase) -> Iterator[Problem]:
    """Check that loops own their counters, have the slots that are read, and nest properly."""
    nodes = program.nodes
    if not any(node.op is Op.LOOP or node.op is Op.COUNTER or node.op is Op.CARRIED for node in nodes):
        return
    loops: dict[int, Loop[int]] = {}  # by the position of the counter
    numbers: set[int] = set()
    inside: list[frozenset[int]] = []  # by position: the counters that the node depends on
    for position, node in enumerate(nodes):
        counters = frozenset[int]().union(*[inside[arg] for arg in node.args])
        if node.op is Op.COUNTER:
            if node.number in numbers:
                yield position, "each counter must have a number of its own"
            numbers.add(node.number)
            counters = frozenset([position])
        elif node.op is Op.CARRIED and nodes[node.args[0]].op is not Op.COUNTER:
            yield position, "the operand must be a counter"
        elif node.op is Op.LOOP:
            loop = Loop.of(node.args)
            if nodes[loop.counter].op is not Op.COUNTER:
                yield position, "a loop must begin with its counter"
            if loops.setdefault(loop.counter, loop) is not loop:
                yield position, "a counter must serve only one loop"
            if any(loop.counter in inside[arg] for arg in loop.on_entry):
                yield position, "the trip count and the initial values must not depend on the loop's own body"
            counters -= {loop.counter}
            if closed := counters & loops.keys():
                yield position, f"a value escapes from the loop of counter %{min(closed)} into this one"
        inside.append(counters)

    for output in () if phase is Phase.HOST_CHECKS else program.outputs:
        if inside[output]:
            yield output, f"a value escapes from the loop of counter %{min(inside[output])} to this output"
    for position, node in enumerate(nodes):
        if node.op in (Op.CARRIED, Op.RESULT):
            owner = loops.get(node.args[0]) if node.op is Op.CARRIED else Loop.of(nodes[node.args[0]].args)
            if owner is None or node.number not in owner.slots:
                yield position, "the loop has no such slot"
            elif nodes[owner.initial[node.number]].kind is not node.kind:
                yield position, "the precision must be that of the slot"


def _dead_nodes(program: Program, phase: Phase) -> Iterator[Problem]:
    used = set(program.outputs).union(*[node.args for node in program.nodes])
    if len(used) < len(program.nodes):
        yield max(set(range(len(program.nodes))) - used), "no output needs this node"


def _names(kinds: tuple[Kind, ...], separator: str = ", ") -> str:
    return separator.join(kind.name for kind in kinds)

"""Interval arithmetic over the domain, which bounds each subexpression and so proves its sign."""

import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence

from alkajit.egraph.identities import Fact
from alkajit.ir import Constant, Kind, Node, Op
from alkajit.ir.analysis.error_bounds import FUNCTIONS
from alkajit.ir.analysis.ranges import ANY, UNIT, Range
from alkajit.ir.analysis.reach import reached
from alkajit.ir.constants import evaluate, less
from .pool import CandidatePool

_PERIODIC = (Op.SIN, Op.COS, Op.TAN)
_UNBOUNDED = (Op.MOD, Op.FMOD, Op.ATAN2, Op.GAMMA)
_TURNING_POINTS = (-1.0, 0.0, 1.0)  # between them, the other functions are monotonic or have no value
_MAX_EXPONENT = 2.0**11  # past it, floats have saturated
_MAX_ANGLE = 2.0**20
_LARGEST = sys.float_info.max
# Each is zero where an operand is.
_KEEP_ZERO = {Op.MUL, Op.NEG, Op.ABS, Op.SQRT, Op.SIN, Op.TAN, Op.SINH, Op.TANH, Op.EXPM1, Op.LOG1P, Op.ERF}
_KEEP_ZERO |= {Op.ASIN, Op.ATAN, Op.ASINH, Op.ATANH}
# From the operands' ranges, whether it always holds and whether it never does.
_COMPARISONS: dict[Op, Callable[[Range, Range], tuple[bool, bool]]] = {
    **dict.fromkeys([Op.LT, Op.BELOW], lambda a, b: (a.high < b.low, a.low >= b.high)),
    Op.LE: lambda a, b: (a.high <= b.low, a.low > b.high),
    Op.EQ: lambda a, b: (False, a.high < b.low or a.low > b.high),
}


class Intervals:
    """Interval analysis of a pool's nodes, assuming that `formula` is real and the `known` ranges hold."""

    def __init__(self, pool: CandidatePool, formula: int, known: Mapping[int, Range]) -> None:
        self._pool = pool
        self._formula, self._known, self._ranges = formula, known, dict(known)
        self._nonzero = _needed_nonzero(pool, formula)

    def range(self, root: int) -> Range:
        for position in self._pool.subgraph([root], self._ranges):
            node = self._pool[position]
            self._ranges[position] = _bounds(node, [self._ranges[arg] for arg in node.args])
        return self._ranges[root]

    def within(self, selector: int, low: float, high: float) -> "Intervals":
        """Return a copy of the analysis that also assumes low <= `selector` <= high, as in a branch."""
        narrowed = {selector: Range(low, high)}
        if self._pool[selector].op is Op.ABS:
            narrowed[self._pool[selector].args[0]] = Range(-high, high)
        for position, new in narrowed.items():
            old = self.range(position)
            narrowed[position] = Range(max(old.low, new.low), min(old.high, new.high))
        return Intervals(self._pool, self._formula, {**self._known, **narrowed})

    def decided(self, root: int) -> int:
        """Fold the comparisons in `root` that the ranges decide."""
        pool, answers = self._pool, {}
        for position in pool.subgraph([root]):
            if (op := pool[position].op) in _COMPARISONS:
                holds, fails = _COMPARISONS[op](*map(self.range, pool[position].args))
                if holds or fails:
                    answers[position] = pool.constant(int(holds), Kind.BOOL)
        return pool.replaced(root, answers)

    def fact(self, position: int) -> Fact:
        """What is known of a node's sign, for the guards of rewrite rules."""
        low, high, _ = self.range(position)
        holds = {
            Fact.NONZERO: low > 0 or high < 0 or position in self._nonzero,
            Fact.NONNEGATIVE: low >= 0,
            Fact.NONPOSITIVE: high <= 0,
        }
        return Fact(sum(fact for fact in holds if holds[fact]))


def _needed_nonzero(pool: CandidatePool, formula: int) -> set[int]:
    """The nodes that are nonzero wherever the formula is finite: unguarded divisors and log operands."""
    unguarded = reached([formula], lambda at: () if pool[at].op is Op.SELECT else pool[at].args)
    nonzero = set()
    for position in sorted(unguarded, reverse=True):
        op, args, *_ = pool[position]
        if op in (Op.DIV, Op.LOG, Op.LOG2, Op.LOG10):
            nonzero.add(args[-1])
        exponent = pool[args[1]].constant if op is Op.POW else None
        if position in nonzero and op in _KEEP_ZERO:
            nonzero.update(args)
        elif position in nonzero and (op is Op.DIV or (exponent is not None and exponent.mantissa)):
            nonzero.add(args[0])
    return nonzero


def _bounds(node: Node, operands: Sequence[Range]) -> Range:
    op = node.op
    if node.kind is not Kind.REAL or op in _UNBOUNDED:
        return ANY
    if node.constant is not None:
        return _hull([_around(node.constant)])
    if op is Op.SELECT:
        return _hull(operands[1:])
    if op in _PERIODIC:
        return _periodic(op, operands[0])
    first, last = operands[0], operands[-1]
    if op is Op.DIV and last.low <= 0 <= last.high:
        has_one_sign = (last.low == 0) != (last.high == 0)
        inverse = Range(0) if last.low == 0 else Range(high=0)
        return _bounds(Node(Op.MUL, (0, 1)), [first, inverse]) if has_one_sign else ANY
    if op is Op.POW and first.low <= 0 and not (last.low > 0 and (first.low == 0 or last.low == last.high)):
        return Range(0) if first.low == 0 else ANY
    places = [{low, high, *(x for x in _TURNING_POINTS if low < x < high)} for low, high, _ in operands]
    is_square = op is Op.MUL and node.args[0] == node.args[1]
    corners = [(x, x) for x in places[0]] if is_square else itertools.product(*places)
    return _hull([_at(op, corner) for corner in corners])


def _periodic(op: Op, angle: Range) -> Range:
    if max(-angle.low, angle.high) > _MAX_ANGLE:
        return ANY if op is Op.TAN else UNIT
    margin = _MAX_ANGLE * 2.0**-48  # for the rounding of pi
    first, last = math.ceil(2 * angle.low / math.pi - margin), math.floor(2 * angle.high / math.pi + margin)
    # In quarter turns from the sine's zero: it is 1 after one, and -1 after three.
    turns = [(quarter + (op is Op.COS)) % 4 for quarter in range(first, last + 1)[:4]]
    peaks = [Range(2 - turn, 2 - turn) for turn in turns if turn % 2]
    return ANY if peaks and op is Op.TAN else _hull([_at(op, [angle.low]), _at(op, [angle.high]), *peaks])


def _at(op: Op, point: Sequence[float]) -> Range:
    """A range of floats that encloses the value of `op` at a point, or NaN if it has no real value."""
    if op is Op.MUL and not all(point):
        return Range(0, 0)  # even times an infinite bound, which no value reaches
    approx = float(FUNCTIONS[op](*point))
    is_huge = op.spec.slow_when_huge and op not in _PERIODIC and abs(point[-1]) > _MAX_EXPONENT
    if is_huge or not all(map(math.isfinite, point)):
        slack = 0 if math.isinf(approx) else 4 * math.ulp(approx)
        keeps_sign = approx == 0 and op not in (Op.DIV, Op.POW)
        low = approx if keeps_sign else approx - slack
        return Range(min(low, _LARGEST), max(approx + slack, -_LARGEST))
    assert op.spec.exact
    return _around(evaluate(op.spec.exact, list(map(Constant.of, point))))


def _around(value: Constant) -> Range:
    nearest = float(value)
    if not value.is_finite or Constant.of(nearest) == value:
        return Range(nearest, nearest)
    if nearest > 0 if math.isinf(nearest) else evaluate(less, [value, Constant.of(nearest)]).mantissa:
        return Range(math.nextafter(nearest, -math.inf), nearest)
    return Range(nearest, math.nextafter(nearest, math.inf))


def _hull(ranges: Sequence[Range]) -> Range:
    real = [r for r in ranges if r.low <= r.high]
    return Range(min(r.low for r in real), max(r.high for r in real)) if real else ANY

"""Writes regrouped complex sums and products as real nodes, in the place of the frontend's."""

import functools
import operator
from collections.abc import Sequence

from alkajit.frontend.functions.complex_numbers import Complex, choose, plus, unsigned
from alkajit.frontend.functions.custom_derivatives import holomorphic
from alkajit.frontend.functions.values import multiply
from alkajit.frontend.lowering.complex_steps import Lowered, has_two_parts, without_sign
from alkajit.ir import Builder, Constant, Node, Op, Term
from alkajit.optimize.algebra.sum_of_products import ONE, Monomial, SumOfProducts
from alkajit.optimize.rewriting import post_order
from alkajit.special.integers import by_squaring
from .reading import ComplexProgram

_MAX_SCALED_NORM = 32  # of a finite value, times its UNIT_SCALE


class PartsWriter:
    """Copies the needed real nodes to a builder, and builds the parts of each root from the DAG instead."""

    def __init__(self, lowered: Lowered, read: ComplexProgram, dag: SumOfProducts, builder: Builder) -> None:
        self._lowered, self._read, self._dag, self._builder = lowered, read, dag, builder
        self._moved: dict[int, int] = {}
        self._values: dict[int, Complex] = {}
        self._reciprocals: dict[int, list[Complex]] = {}  # the factors of each

    def outputs(self) -> Sequence[int]:
        lowered, read, builder, moved = self._lowered, self._read, self._builder, self._moved
        items = dict(zip(map(id, read.roots), self._dag.outputs, strict=True))
        for position, node in enumerate(lowered.program.nodes):
            if position not in read.needed:
                continue
            if step := read.owners.get(position):
                value = self._built(items[id(step)])
                for old, new in (step.result.re, value.re), (step.result.im, value.im):
                    size, is_negative = without_sign(old)
                    if size == position:
                        moved[position] = (-new if is_negative else new).position
                continue
            moved[position] = builder.copy(node, [*map(self._position, node.args)])
            if custom := lowered.custom_derivatives.get(position):
                builder.set_derivative(moved[position], [*map(self._position, custom[0])], custom[1])
        return [moved[output] for output in lowered.program.outputs]

    def _position(self, old: int) -> int:
        """A node's new position. Only a constant may be needed before its turn."""
        if old in self._moved:
            return self._moved[old]
        node = self._lowered.program.nodes[old]
        assert node.op is Op.CONST
        return self._builder.copy(node, ())

    def _term(self, old: Term) -> Term:
        size, is_negative = without_sign(old)
        new = Term(self._builder, self._position(size))
        return -new if is_negative else new

    def _built(self, root: int) -> Complex:
        dag, values = self._dag, self._values
        for number in post_order([root], lambda at: () if at in values else dag.operands[at]):
            if number in values:
                continue
            if isinstance(item := dag.items[number], Node):
                values[number] = self._node(number, item)
            elif len(item) == 1:
                values[number] = self._product(item[0], dag.levels[number])
            else:
                terms = [
                    -values[base] if is_negative else values[base] for ((base, _),), _, is_negative in item
                ]
                values[number] = functools.reduce(_fusible_sum, terms)
        return values[root]

    def _node(self, number: int, node: Node) -> Complex:
        if node.op is Op.INPUT:
            old = self._read.leaves[node.number]
            if isinstance(old, Term):
                return Complex.of(self._term(old))
            return Complex(self._term(old.re), self._term(old.im))
        if node.constant is not None:
            return self._constant(node.constant)
        first, second = map(self._values.__getitem__, node.args)
        if node.op is Op.DIV:
            self._reciprocals[number] = _reciprocal(second)
            return functools.reduce(operator.mul, self._reciprocals[number])
        if node.op is Op.POW:
            assert second.re.constant is not None
            return by_squaring(first, int(second.re.constant))
        assert node.op is Op.MUL
        return first * second

    def _constant(self, value: Constant) -> Complex:
        return Complex.of(Term(self._builder, self._builder.constant(value)))

    def _product(self, term: Monomial, level: int) -> Complex:
        """Multiply in the frontend's order, so that the product has the same range, and divide last."""
        levels, values, inverses = self._dag.levels, [self._constant(term.scale)] * (term.scale != ONE), []
        for base, degree in sorted(term.factors, key=lambda factor: levels[factor[0]]):
            if base in self._reciprocals and levels[base] == level and degree == 1:
                inverses += self._reciprocals[base]
            else:
                values.append(by_squaring(self._values[base], degree))
        if not values:  # as in 1/(z*w), where 1/z alone might overflow
            inverses.sort(key=has_two_parts)
        factors = [value.simplest for value in sorted(values, key=has_two_parts)]
        result = functools.reduce(
            operator.mul, [Complex.of(multiply(factors)), *inverses] if factors else inverses
        )
        return -result if term.is_negative else result


def _fusible_sum(a: Complex, b: Complex) -> Complex:
    return Complex(plus(a.re, b.re, is_fusible=True), plus(a.im, b.im, is_fusible=True))


def _reciprocal(z: Complex) -> list[Complex]:
    """Factor 1/z, so that a dividend that is multiplied by each factor in turn stays in range."""
    if not has_two_parts(z):
        return [z.reciprocal]
    if z.re.node.op is Op.SELECT is z.im.node.op:
        is_imaginary, zero, size = z.re.operands
        swapped = is_imaginary.position, size.position, zero.position
        if zero.is_constant(0) and z.im.node.args == swapped:  # the root of a real is real or imaginary
            return [Complex(is_imaginary.choose(0, 1 / size), -is_imaginary.choose(1 / size, 0))]
    (re, re_negative), (im, im_negative) = unsigned(z.re), unsigned(z.im)
    scale = re.apply(Op.UNIT_SCALE, im)
    inverse = _scaled_reciprocal(Complex(re * scale, im * scale))
    inverse = inverse if re_negative == im_negative else inverse.conjugate
    return [Complex.of(scale), -inverse if re_negative else inverse]


def _minus_square(z: Complex) -> Complex:
    return -(z * z)


@holomorphic(lambda z: _minus_square(_scaled_reciprocal(z)))
def _scaled_reciprocal(z: Complex) -> Complex:
    """Compute 1/z for a z of modulus near 1, or 0 for an infinite one."""
    norm = z.re * z.re + z.im * z.im
    inverse = norm.lift(1).apply(Op.NORMAL_DIV, norm)
    return choose(norm.lift(_MAX_SCALED_NORM).below(norm), norm.lift(0), z * inverse).conjugate

"""Lowers sums of products to binary operations, and chooses the fused multiply-adds for both targets."""

from alkajit.ir import Builder, Node, Op, Program
from alkajit.optimize.powers import integer_power
from .scheduling import schedule
from .sum_of_products import ONE, Monomial, SumOfProducts

_CONST, _NEG, _ADD, _MUL, _DIV, _MULADD = Op.CONST, Op.NEG, Op.ADD, Op.MUL, Op.DIV, Op.MULADD


class Writer:
    """Builds a program from a `SumOfProducts` that `cse_terms` and `cse_factors` have been run on."""

    def __init__(self, dag: SumOfProducts) -> None:
        self._dag = dag
        self._builder = Builder()
        self._positions: dict[int, int] = {}
        self._uses = uses = [0] * len(dag.items)
        as_terms: dict[int, int] = {}  # how often each product is a term of a sum at its own level
        lengths, levels = dag.lengths, dag.levels
        for number in dag.reachable():
            is_sum = lengths[number] > 1
            for operand in dag.operands[number]:
                uses[operand] += 1
                if is_sum and lengths[operand] == 1 and levels[operand] == levels[number]:
                    as_terms[operand] = as_terms.get(operand, 0) + 1
        for output in dag.outputs:
            uses[output] += 1
        # The products that are used only as terms, and so are computed within their sums.
        self._fused = {
            number: dag.terms(number)[0] for number, count in as_terms.items() if count == uses[number]
        }

    def program(self, like: Program, peak_limit: float) -> Program | None:
        """Build the program. None if scheduling gives up, at `peak_limit` live values."""
        dag, builder, positions, fused = self._dag, self._builder, self._positions, self._fused
        if (steps := schedule(dag, fused, peak_limit)) is None:
            return None
        for number, part in steps:
            item = dag.items[number]
            if part:
                terms = dag.terms(number)[part]
                if terms[0].factors[0][0] in fused and terms[-1].factors[0][0] not in fused:
                    terms = terms[::-1]  # a term that cannot fuse goes first
                for term in terms:
                    positions[number] = self._added(positions.get(number), term)
            elif isinstance(item, Node):
                positions[number] = builder.copy(item, [*map(positions.__getitem__, item.args)])
            else:
                positions[number] = self._product(item[0], *self._factors(item[0]))
        return builder.replacing(like, [positions[output] for output in dag.outputs])

    def _factors(self, term: Monomial) -> tuple[list[int], int | None]:
        """Build a product's factors, invariant ones first. A reciprocal with no other use is its divisor."""
        builder, levels, factors = self._builder, self._dag.levels, term.factors
        values, divisor, top = [] if term.scale == ONE else [builder.constant(term.scale)], None, 0
        for base, _ in factors:
            if levels[base] < top:
                factors = tuple(sorted(factors, key=lambda factor: levels[factor[0]]))
                break
            top = levels[base]
        for base, exponent in factors:
            node = builder.nodes[value := self._positions[base]]
            if exponent != 1:
                values.append(integer_power(builder, value, exponent))
            elif (
                node.op is _DIV
                and divisor is None
                and self._uses[base] == 1
                and levels[base] == levels[factors[-1][0]]
                and builder.nodes[node.args[0]].constant == ONE
            ):
                divisor = node.args[1]
            else:
                values.append(value)
        return values or [builder.constant(ONE)], divisor

    def _product(self, term: Monomial, values: list[int], divisor: int | None) -> int:
        apply, result = self._builder.apply, values[0]
        for value in values[1:]:
            result = apply(_MUL, result, value)
        if divisor is not None:
            result = apply(_DIV, result, divisor)
        return apply(_NEG, result) if term.is_negative else result

    def _added(self, total: int | None, term: Monomial) -> int:
        apply, nodes, number = self._builder.apply, self._builder.nodes, term.factors[0][0]
        if (product := self._fused.get(number)) is None:
            value = self._positions[number]
        else:
            values, divisor = self._factors(product)
            if total is not None and divisor is None and len(values) > 1 and not product.is_negative:
                last = values.pop()
                first = values[0] if len(values) == 1 else self._product(product, values, None)
                if nodes[first].op is not _CONST or nodes[last].op is not _CONST:
                    return self._multiply_add(first, last, term.is_negative, total)
                values = [first, last]
            value = self._product(product, values, divisor)
            if total is not None and nodes[value].op is _MUL:  # as a power is
                left, right = nodes[value].args
                return self._multiply_add(left, right, term.is_negative, total)
        value = apply(_NEG, value) if term.is_negative else value
        return value if total is None else apply(_ADD, total, value)

    def _multiply_add(self, left: int, right: int, is_negative: bool, total: int) -> int:
        apply = self._builder.apply
        if left > right:
            left, right = right, left
        return apply(_MULADD, apply(_NEG, left) if is_negative else left, right, total)

"""Lowers sums of products to binary operations, and chooses the fused multiply-adds for both targets."""

import functools
from collections import Counter

from alkajit.ir import Builder, Node, Op, Program
from alkajit.optimize.powers import integer_power
from .scheduling import schedule
from .sum_of_products import ONE, Monomial, SumOfProducts, operands_of


class Writer:
    """Builds a program from a `SumOfProducts` that `cse_terms` and `cse_factors` have been run on."""

    def __init__(self, dag: SumOfProducts) -> None:
        self._dag = dag
        self._builder = Builder()
        self._positions: dict[int, int] = {}
        self._reachable = dag.reachable()
        self._uses = Counter(arg for n in self._reachable for arg in operands_of(dag.items[n]))
        self._uses.update(dag.outputs)
        sums = {n: item for n in self._reachable if not isinstance(item := dag.items[n], Node)}
        as_terms = Counter(
            term.factors[0][0]
            for n, item in sums.items()
            if len(item) > 1
            for term in item
            if dag.levels[term.factors[0][0]] == dag.levels[n]
        )
        # The products that are used only as terms, and so are computed within their sums.
        self._fused = {
            number: sums[number][0]
            for number, count in as_terms.items()
            if count == self._uses[number] and len(sums.get(number, ())) == 1
        }

    def program(self, like: Program) -> Program:
        positions = self._positions
        for number, terms, _ in schedule(self._dag, self._reachable, self._fused):
            item = self._dag.items[number]
            if isinstance(item, Node):
                positions[number] = self._builder.copy(item, [positions[arg] for arg in item.args])
            elif not terms:
                positions[number] = self._product(item[0])
            else:
                # A term that cannot fuse goes first.
                addends = item[terms.start : terms.stop]
                for term in sorted(addends, key=lambda term: term.factors[0][0] in self._fused):
                    positions[number] = self._added(positions.get(number), term)
        return self._builder.replacing(like, [positions[output] for output in self._dag.outputs])

    def _product(self, term: Monomial) -> int:
        builder, levels = self._builder, self._dag.levels
        values = [builder.constant(term.scale)] if term.scale != ONE else []
        factors, divisor = sorted(term.factors, key=lambda factor: levels[factor[0]]), None
        for base, exponent in factors:
            node = builder[value := self._positions[base]]
            is_inverse = node.op is Op.DIV and builder[node.args[0]].constant == ONE
            is_lone = exponent == self._uses[base] == 1 and levels[base] == levels[factors[-1][0]]
            if is_inverse and is_lone and divisor is None:
                divisor = node.args[1]
            else:
                values.append(integer_power(builder, value, exponent))
        result = functools.reduce(functools.partial(builder.apply, Op.MUL), values or [builder.constant(1)])
        if divisor is not None:
            result = builder.apply(Op.DIV, result, divisor)
        return self._signed(result, term.is_negative)

    def _added(self, total: int | None, term: Monomial) -> int:
        builder, ((number, _),) = self._builder, term.factors
        if number not in self._fused:
            value = self._positions[number]
        else:
            node = builder[value := self._product(self._fused[number])]
            if total is not None and node.op is Op.MUL:
                left, right = node.args
                return builder.apply(Op.MULADD, self._signed(left, term.is_negative), right, total)
        value = self._signed(value, term.is_negative)
        return value if total is None else builder.apply(Op.ADD, total, value)

    def _signed(self, value: int, is_negative: bool) -> int:
        return self._builder.apply(Op.NEG, value) if is_negative else value

"""Writes sums of products as operations on two values. Both targets fuse the pairs that are fused here."""

from collections import Counter

from ...ir import Builder, Node, Op, Program
from ..powers import whole_power
from .forms import ONE, Forms, Monomial, Sum


class Writer:
    """No exponent may be negative."""

    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self._builder = Builder()
        self._positions: dict[int, int] = {}
        self._needed = forms.needed()
        self._uses = forms.use_counts(self._needed)
        sums = (item for number in self._needed if not isinstance(item := forms.items[number], Node))
        self._uses_in_sums = Counter(term.factors[0][0] for item in sums if len(item) > 1 for term in item)

    def program(self, like: Program) -> Program:
        positions = self._positions
        for number in self._needed:
            item = self._forms.items[number]
            if isinstance(item, Node):
                positions[number] = self._node(item)
            else:
                positions[number] = self._sum(item) if len(item) > 1 else self._product(item[0])
        outputs = [positions[output] for output in self._forms.outputs]
        return self._builder.finish(outputs, like.n_inputs, like.nonnegative_inputs)

    def _node(self, node: Node) -> int:
        return self._builder.copy(node, [self._positions[arg] for arg in node.args])

    def _product(self, term: Monomial) -> int:
        builder, levels = self._builder, self._forms.levels
        values = [builder.constant(term.size)] if term.size != ONE else []
        divisor = None
        for base, exponent in sorted(term.factors, key=lambda factor: levels[factor[0]]):
            value = self._positions[base]
            node = builder[value]
            is_inverse = node.op is Op.DIV and builder[node.args[0]].constant == ONE
            is_lone = exponent == self._uses[base] == 1 and levels[base] == max(
                levels[b] for b, _ in term.factors
            )
            if is_inverse and is_lone and divisor is None:
                divisor = node.args[1]
            else:
                values.append(whole_power(builder, value, exponent))
        result = values[0] if values else builder.constant(1)
        for value in values[1:]:
            result = builder.apply(Op.MUL, result, value)
        if divisor is not None:
            result = builder.apply(Op.DIV, result, divisor)
        return builder.apply(Op.NEG, result) if term.is_negative else result

    def _sum(self, terms: Sum) -> int:
        builder, addends = self._builder, []
        for term in terms:
            ((item, _),), is_negative = term.factors, term.is_negative
            value = self._positions[item]
            if builder[value].op is Op.NEG:
                value, is_negative = builder[value].args[0], not is_negative
            fuses = builder[value].op is Op.MUL and self._uses_in_sums[item] == self._uses[item]
            addends.append((value, is_negative, fuses))
        addends.sort()
        first = next((addend for addend in addends if not addend[2]), addends[0])
        addends.remove(first)
        result = self._signed(*first[:2])
        for value, is_negative, fuses in addends:
            if fuses:
                left, right = builder[value].args
                result = builder.apply(Op.MULADD, self._signed(left, is_negative), right, result)
            else:
                result = builder.apply(Op.ADD, result, self._signed(value, is_negative))
        return result

    def _signed(self, value: int, is_negative: bool) -> int:
        return self._builder.apply(Op.NEG, value) if is_negative else value

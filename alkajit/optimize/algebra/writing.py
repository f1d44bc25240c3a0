"""Writes sums of products as operations on two values. Both targets fuse the pairs that are fused here."""

from collections import Counter

from alkajit.ir import Builder, Node, Op, Program
from alkajit.optimize.powers import whole_power
from .forms import ONE, Forms, Monomial
from .ordering import order_steps


class Writer:
    """The forms must be as `share_pairs` leaves them."""

    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self._builder = Builder()
        self._positions: dict[int, int] = {}
        self._needed = forms.needed()
        self._uses = forms.use_counts(self._needed)
        sums = {n: item for n in self._needed if not isinstance(item := forms.items[n], Node)}
        as_terms = Counter(
            term.factors[0][0]
            for n, item in sums.items()
            if len(item) > 1
            for term in item
            if forms.levels[term.factors[0][0]] == forms.levels[n]
        )
        # The products that are used only as terms, and so are computed within their sums.
        self._fused = {
            number: sums[number][0]
            for number, count in as_terms.items()
            if count == self._uses[number] and len(sums.get(number, ())) == 1
        }

    def program(self, like: Program) -> Program:
        positions = self._positions
        for number, terms, _ in order_steps(self._forms, self._needed, self._fused):
            item = self._forms.items[number]
            if isinstance(item, Node):
                positions[number] = self._builder.copy(item, [positions[arg] for arg in item.args])
            elif not terms:
                positions[number] = self._product(item[0])
            else:
                # A term that cannot fuse goes first.
                for term in sorted(
                    item[terms.start : terms.stop], key=lambda t: t.factors[0][0] in self._fused
                ):
                    positions[number] = self._added(positions.get(number), term)
        return self._builder.replacing(like, [positions[output] for output in self._forms.outputs])

    def _product(self, term: Monomial) -> int:
        builder, levels = self._builder, self._forms.levels
        values = [builder.constant(term.size)] if term.size != ONE else []
        factors, divisor = sorted(term.factors, key=lambda factor: levels[factor[0]]), None
        for base, exponent in factors:
            node = builder[value := self._positions[base]]
            is_inverse = node.op is Op.DIV and builder[node.args[0]].constant == ONE
            is_lone = exponent == self._uses[base] == 1 and levels[base] == levels[factors[-1][0]]
            if is_inverse and is_lone and divisor is None:
                divisor = node.args[1]
            else:
                values.append(whole_power(builder, value, exponent))
        result = values[0] if values else builder.constant(1)
        for value in values[1:]:
            result = builder.apply(Op.MUL, result, value)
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
                return builder.apply(
                    Op.MULADD, self._signed(node.args[0], term.is_negative), node.args[1], total
                )
        value = self._signed(value, term.is_negative)
        return value if total is None else builder.apply(Op.ADD, total, value)

    def _signed(self, value: int, is_negative: bool) -> int:
        return self._builder.apply(Op.NEG, value) if is_negative else value

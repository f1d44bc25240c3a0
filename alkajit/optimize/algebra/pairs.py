"""CSE across n-ary sums and products: a pair of terms or factors that recurs is computed once."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

from .sum_of_products import ONE, Monomial, SumOfProducts

_Operands = dict[int, bool]  # the items of a sum or product, and whether each is negated
_Pair = tuple[int, int, bool]  # two items, and whether their signs differ
_MAX_PAIRED = 48  # items of one sum or product: the pairs grow with the square of this


def cse_terms(dag: SumOfProducts, min_uses: int) -> None:
    """Compute once each pair of terms that `min_uses` or more sums share. Every term becomes one operand."""
    sums: dict[int, _Operands] = {}
    for number, terms in dag.sums():
        if len(terms) > 1:
            sums[number] = args = {}
            for term in terms:
                item = dag.item_of(term.unsigned)
                while item in args:  # a sum holds each item once, so a repeat becomes a copy
                    item = dag.add((Monomial.of(item),))
                args[item] = term.is_negative

    def add(left: int, right: int, is_opposite: bool) -> int:
        return dag.append(_as_sum({left: False, right: is_opposite}))

    _extract(list(sums.values()), min_uses, add)
    for number, args in sums.items():
        # A product that opens a sum cannot fuse, so any other term goes first.
        ordered = sorted(_as_sum(args), key=lambda t: dag.term_of(t.factors[0][0]) != t.unsigned)
        dag.items[number] = tuple(ordered)


def cse_factors(dag: SumOfProducts, min_uses: int) -> None:
    """Compute once each pair of factors that `min_uses` or more products share. Run after `cse_terms`."""
    products = {number: terms[0] for number, terms in dag.sums() if len(terms) == 1}
    exprs = {}
    for number, term in products.items():
        if term.n_operands > 1:
            items = [dag.constant(term.scale)] if term.scale != ONE else []
            items += [dag.item_of(Monomial((factor,))) for factor in term.factors]
            if len(set(items)) == len(items):
                exprs[number] = dict.fromkeys(items, False)

    def multiply(left: int, right: int, _: bool) -> int:
        return dag.append((Monomial(((left, 1), (right, 1))),))

    first_pair = len(dag.items)
    _extract(list(exprs.values()), min_uses, multiply)
    for number, args in exprs.items():
        factors = [(item, 1) for item in sorted(args, key=lambda item: item < first_pair)]
        dag.items[number] = (Monomial(tuple(factors), ONE, products[number].is_negative),)


def _as_sum(args: _Operands) -> tuple[Monomial, ...]:
    return tuple([Monomial(((item, 1),), ONE, is_negative) for item, is_negative in args.items()])


def _extract(exprs: list[_Operands], min_uses: int, join: Callable[[int, int, bool], int]) -> None:
    """Greedily replace the most frequent pair of operands by `join(*pair)`, down to `min_uses` uses.

    Ties follow the source order, which is known not to overflow: G*m1 and then m2, not m1*m2.
    """
    users: dict[int, set[int]] = defaultdict(set)
    for index, args in enumerate(exprs):
        for item in args:
            users[item].add(index)
    counts: Counter[_Pair] = Counter()
    for args in exprs:
        common = [item for item in args if len(users[item]) >= min_uses]
        for start in range(0, len(common), _MAX_PAIRED):
            pairs = itertools.combinations(common[start : start + _MAX_PAIRED], 2)
            counts.update(
                [(a, b, args[a] != args[b]) if a < b else (b, a, args[a] != args[b]) for a, b in pairs]
            )
    queue = sorted((-n, rank, pair) for rank, (pair, n) in enumerate(counts.items()) if n >= min_uses)
    while queue:
        old_count, rank, pair = heapq.heappop(queue)
        left, right, is_opposite = pair
        with_both = users[left] & users[right]
        found = [i for i in with_both if (exprs[i][left] != exprs[i][right]) == is_opposite]
        if len(found) < -old_count:
            if len(found) >= min_uses:
                heapq.heappush(queue, (-len(found), rank, pair))
            continue
        new, partners = join(*pair), Counter[tuple[int, bool]]()
        for index in found:
            args = exprs[index]
            sign = args.pop(left)
            del args[right]
            users[left].remove(index)
            users[right].remove(index)
            partners.update([(item, args[item] != sign) for item in itertools.islice(args, _MAX_PAIRED)])
            args[new] = sign
            users[new].add(index)
        for rank, ((item, is_opposite), count) in enumerate(partners.items(), -len(partners)):
            if count >= min_uses:
                heapq.heappush(queue, (-count, rank, (item, new, is_opposite)))

"""The order in which SymPy prints terms and factors, and so in which `sympy.lambdify` combines them.

For terms it is the lexicographic order of monomials in their generators, as in `Expr.as_ordered_terms`.
That method recurses over the whole tree and evaluates constants, so the keys are built here from small trees.
"""

import math
from collections.abc import Sequence
from typing import Any

import sympy as sp

from alkajit.frontend.reading.sympy_dag import Structure, parts_of, printed, small_tree

_MAX_COMPARED_NODES = 64  # larger generators of one class keep the order of their first use.
_ONE = (sp.Number.class_key(), (0, ()), (), 1.0)

_Key = tuple[Any, ...]  # as of `sort_key`: the class, the operands, the exponent and the coefficient


class PrintedOrder:
    """Sorts terms and factors as SymPy prints them, memoising the sort keys."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._large: dict[int, int] = {}  # by identity, in the order of their first use
        self._unsorted: set[int] = set()
        self._keys: dict[int, _Key] = {}  # by id(), of expressions that the structure keeps alive

    def keep_order(self, products: Sequence[Any]) -> None:
        """Make `factors` leave these products in SymPy's stored order, which exposes more common prefixes."""
        self._unsorted.update(self._structure[product].identity for product in products)

    def factors(self, product: Any) -> Sequence[Any]:
        """Return a product's factors in printed order, or as stored if the user seems to have set it."""
        names = [factor.name for factor in product.args if type(factor) is sp.Symbol]
        if self._structure[product].identity in self._unsorted or names != sorted(names):
            return factors_of(product)
        for factor in product.args:
            self._add_keys(factor)
        return sorted(product.args, key=lambda factor: self._keys[id(factor)])

    def terms(self, terms: Sequence[Any]) -> list[Any]:
        for term in terms:
            for factor in self._variable_factors(term):
                self._add_keys(factor)
        return self._sorted(terms)

    def _sorted(self, terms: Sequence[Any]) -> list[Any]:
        """Sort terms whose factors already have keys."""
        monomials = [list(map(self._as_power, self._variable_factors(term))) for term in terms]
        generators = sorted({generator for monomial in monomials for generator, _ in monomial})
        ranks = {generator: rank for rank, generator in enumerate(generators)}

        def key(index: int) -> list[tuple[int, ...]]:
            # A generator that is absent has the exponent 0: after the positive ones, and before the negative.
            powers = sorted((ranks[generator], n) for generator, n in monomials[index])
            return [*((0, rank, -n) if n > 0 else (2, -rank, -n) for rank, n in powers), (1,)]

        return [terms[index] for index in sorted(range(len(terms)), key=key)]

    def _variable_factors(self, term: Any) -> list[Any]:
        return [factor for factor in factors_of(term) if self._structure[factor].symbols]

    def _as_power(self, factor: Any) -> tuple[_Key, int]:
        """Split into generator and integer exponent: x**(3/2) is sqrt(x), 3, and exp(-x) is exp(x), -1."""
        key = self._keys[id(factor)]
        exponent = factor.args[-1] if type(factor) in (sp.Pow, sp.exp) else None
        if id(exponent) not in self._keys or not isinstance(ratio := factors_of(exponent)[0], sp.Rational):
            return key, 1
        unit = (*self._keys[id(exponent)][:3], 1 / ratio.q)
        return (key[0], (1, (unit,)), *key[2:]) if type(factor) is sp.exp else (*key[:2], unit, 1.0), ratio.p

    def _add_keys(self, root: Any) -> None:
        if id(root) in self._keys:
            return
        base, exponent = root.args if type(root) is sp.Pow else (root, None)
        for part in (base, exponent) if exponent is not None else (base,):
            if (tree := [part] if _is_named(part) else small_tree(part, _MAX_COMPARED_NODES)) is None:
                operands = math.inf, self._large.setdefault(self._structure[part].identity, len(self._large))
                self._keys[id(part)] = _class_key(part), operands, _ONE, 1.0
            for expr in reversed(tree or ()):
                self._keys[id(expr)] = self._keys.get(id(expr)) or self._from_parts(expr)
        self._keys[id(root)] = self._keys.get(id(root)) or self._from_parts(root)

    def _from_parts(self, expr: Any) -> _Key:
        keys, parts = self._keys, parts_of(expr)
        if isinstance(expr, sp.Number):
            return *_ONE[:3], float(expr)
        if isinstance(expr, sp.Dummy) or _is_named(expr):  # which a pickle stores as a Dummy
            return sp.Dummy.class_key(), (2, (str(expr.name), getattr(expr, "dummy_index", 0))), _ONE, 1.0
        if not parts or isinstance(expr, sp.Indexed):
            name = printed(expr) if parts else getattr(expr, "name", "")
            return _class_key(expr), (1, (str(name),)), _ONE, 1.0
        if type(expr) is sp.Pow:
            base = keys[id(parts[0])]
            is_scaled = type(parts[0]) is sp.Mul and base[0] != sp.Mul.class_key()  # as (-x)**y is
            return *((sp.Mul.class_key(), (1, (base,))) if is_scaled else base[:2]), keys[id(parts[1])], 1.0
        operands = [keys.get(id(part), _ONE) for part in (self._sorted(parts) if expr.is_Add else parts)]
        coefficient = 1.0
        if type(expr) is sp.Mul:
            coefficient = operands.pop(0)[3] if isinstance(parts[0], sp.Number) else 1.0
            if len(operands) == 1:
                return *operands[0][:3], coefficient
            operands.sort()
        return _class_key(expr), (len(operands), tuple(operands)), _ONE, coefficient


def factors_of(term: Any) -> tuple[Any, ...]:
    return term.args if type(term) is sp.Mul else (term,)


def _is_named(expr: Any) -> bool:
    """Whether the expression is a named SymPy atom that still has `args`, such as a coordinate or a unit."""
    return isinstance(expr, sp.AtomicExpr) and bool(expr.args) and hasattr(expr, "name")


def _class_key(expr: Any) -> tuple[Any, ...]:
    return expr.class_key() if isinstance(expr, sp.Basic) else ()

"""Operations that a target lacks or gets wrong, each written once in terms of what all targets have."""

from collections.abc import Callable

from ..ir import Op, Term
from .logarithm import log2
from .modulo import modulo

DEFINITIONS: dict[Op, Callable[..., Term]] = {Op.LOG2: log2, Op.MOD: modulo}

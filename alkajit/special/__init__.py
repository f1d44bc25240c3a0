"""Operations that no target has, each written once in terms of the others."""

from ..ir import Op
from .modulo import modulo

DEFINITIONS = {Op.MOD: modulo}

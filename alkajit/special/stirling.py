"""The remainder of Stirling's formula for log(gamma(x)), by a polynomial fit in 1/x**2 (DLMF 5.11.1)."""

from alkajit.ir import Term
from .toolkit import fitted

FROM = 8  # the least argument


def correction(x: Term) -> Term:
    """Stirling's remainder log(gamma(x)) - (x - 1/2) log(x) + x - log(2 pi)/2, for x >= `FROM`."""
    inverse = 1 / x
    return inverse * fitted("stirling.correction", inverse * inverse)

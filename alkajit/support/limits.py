"""The limits on what is compiled and run. docs/limits.md states them."""

from dataclasses import dataclass

from alkajit.errors import (
    AlkajitError,
    ArgumentValueError,
    ParseError,
    ShapeError,
    TableIndexError,
    UnsupportedError,
)


@dataclass
class Limit:
    most: int
    unit: str
    remediation: str
    error: type[AlkajitError] = UnsupportedError

    def check(self, count: float, subject: str = "the expression") -> None:
        if count > self.most:
            raise self.error(
                f"{subject} has over {self.most:,} {self.unit}, which is the limit", self.remediation
            )


TEXT = Limit(2**27, "bytes", "Split it, or build the expression in SymPy and use lambdify.", ParseError)
OPERATIONS = Limit(
    2_000_000, "operations", "Compile its outputs as several functions, or write its long sums as Sum."
)
ARGUMENTS = Limit(1_000_000, "arguments", "Pass them in one array, as an IndexedBase.")
OUTPUTS = Limit(2**22, "outputs", "Compile them as several functions, and leave out those that are zero.")
NESTING = Limit(
    64, "levels of nesting", "Flatten it, and check that no container holds itself.", ArgumentValueError
)
POINTS = Limit(2**63 - 1, "points", "Work on the data in parts.", ShapeError)
TERMS = Limit(
    10**12,
    "terms at one point",
    "Call .doit() for a closed form, or make the index an array and reduce over it with .sum or .prod.",
    TableIndexError,
)

"""The intermediate representation: an immutable, hash-consed graph in topological order.

A program does not fix its precision: code generation picks float32 or float64 for the values of kind REAL.
"""

from .constants import Constant
from .ops import Kind, Op, Singularity
from .program import Builder, Node, Program
from .terms import Term

__all__ = ["Builder", "Constant", "Kind", "Node", "Op", "Program", "Singularity", "Term"]

"""The reductions over a broadcast that an all-pairs kernel would make slower, or give too much memory."""

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen.abi import ReductionStrategy
from alkajit.runtime.cpu import partition as cpu_partition
from alkajit.runtime.cuda import partition as gpu_partition
from tests.support import x, y

U = sp.IndexedBase("U")


class _Planned(Exception):
    """Ends a call before it compiles a kernel."""


@pytest.fixture
def takes_pairs(monkeypatch):
    """Say whether a CPU with 16 lanes, and a GPU, would take the all-pairs kernel for a sum."""
    on_cpu = cpu_partition.choose_strategy

    def choose(job, geometry, _):
        raise _Planned(on_cpu(job, geometry, 16), gpu_partition.choose_strategy(job, geometry))

    def takes(expr, targets, sources, axis):
        with pytest.raises(_Planned) as planned:
            alkajit.lambdify([U, x, y], expr).sum(
                np.ones((3, 3)), np.zeros(targets), np.zeros(sources), axis=axis
            )
        return tuple(strategy is ReductionStrategy.ALL_PAIRS for strategy in planned.value.args)

    monkeypatch.setattr(cpu_partition, "choose_strategy", choose)
    return takes


def test_a_gpu_gives_no_block_to_a_tiny_batch(takes_pairs):
    assert takes_pairs(x * y, (9000, 16, 1), (9000, 1, 8), 2) == (True, False)
    assert takes_pairs(x * y, (300, 64, 1), (300, 1, 64), 2) == (True, True)


def test_a_gpu_reads_a_grid_along_its_rows(takes_pairs):
    assert takes_pairs(U[x, y], (1024, 1), (1024,), 1) == (True, False)


def test_idle_lanes_count_against_a_costly_expression(takes_pairs):
    assert takes_pairs(x * y, (9, 1), (200_000,), 1) == (True, True)
    assert takes_pairs(sp.erf(x * y), (9, 1), (200_000,), 1) == (False, True)


def test_small_problems_are_walked_along_a_last_axis_of_batches(takes_pairs):
    assert takes_pairs(x * y, (16, 1, 999), (1, 300, 999), 1) == (False, False)


def test_a_total_keeps_no_accumulators_for_very_many_targets(takes_pairs):
    assert takes_pairs(x * y, (4, 600, 1), (4, 1, 600), (1, 2)) == (True, True)
    assert takes_pairs(x * y, (20_000, 600, 1), (20_000, 1, 600), (1, 2)) == (False, False)

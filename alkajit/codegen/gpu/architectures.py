"""The published facts of each GPU architecture that the cost models need."""

from typing import NamedTuple


class Card(NamedTuple):
    """The properties of a GPU that set its peak rates."""

    name: str
    multiprocessors: int
    clock_rate: float  # Hz
    bandwidth: float  # bytes a second


class Architecture(NamedTuple):
    """What one multiprocessor has, and a typical card."""

    float32_lanes: int
    float64_lanes: int
    shared_kib: int
    max_threads: int
    card: Card

    @property
    def has_fast_float64(self) -> bool:
        return 2 * self.float64_lanes >= self.float32_lanes


# By compute capability. sm_87 has more shared memory, but sm_88 runs its code too.
BY_CAPABILITY = {
    75: Architecture(64, 2, 64, 1024, Card("T4", 40, 1.59e9, 320e9)),
    80: Architecture(64, 32, 164, 2048, Card("A100", 108, 1.41e9, 2039e9)),
    86: Architecture(128, 2, 100, 1536, Card("RTX 3090", 82, 1.70e9, 936e9)),
    87: Architecture(128, 2, 100, 1536, Card("Jetson AGX Orin", 16, 1.30e9, 205e9)),
    89: Architecture(128, 2, 100, 1536, Card("RTX 4090", 128, 2.52e9, 1008e9)),
    90: Architecture(128, 64, 228, 2048, Card("H100", 132, 1.98e9, 3352e9)),
    100: Architecture(128, 64, 228, 2048, Card("B200", 148, 1.96e9, 7700e9)),
    103: Architecture(128, 2, 228, 2048, Card("B300", 148, 2.03e9, 7700e9)),
    110: Architecture(128, 2, 228, 1536, Card("Jetson AGX Thor", 20, 1.57e9, 273e9)),
    120: Architecture(128, 2, 100, 1536, Card("RTX 5090", 170, 2.41e9, 1792e9)),
    121: Architecture(128, 2, 100, 1536, Card("GB10", 48, 2.42e9, 273e9)),
}


def typical_card(capability: int) -> Card:
    return BY_CAPABILITY[capability].card

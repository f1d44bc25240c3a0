"""Lock-free hash tables and union-find for the kernels. No thread ever waits for another."""

from enum import IntEnum

from alkajit.codegen.llvm.script import Ids, Operand, Word, Words
from alkajit.egraph import keys

SLOT_WORDS = 2  # a key, or 0, and its class
_MULTIPLIER = 0x9E3779B97F4A7C15
_PROBES_BETWEEN_POLLS = 32


class Counter(IntEnum):
    """Indices into the kernels' array of counters. Gaps keep the often-read flags apart from the counts."""

    ENODES = 0
    CLASSES = 1
    PAIRS = 2
    CHANGED = 4
    IS_FULL = 8
    RUNAWAY_RULE = 9  # the rule's index plus 1
    COUNT = 12


def hashed(word: Word) -> Word:
    """Hash a word. Only the high bits of the result are well mixed."""
    product = word * _MULTIPLIER
    return (product ^ product >> 32) * _MULTIPLIER


def packed(template: Word, a: Word, b: Word) -> Word:
    """Pack an operator's template and two children into a key. Commutative operands are sorted."""
    swaps: Word = keys.commutes(template) & (b < a)
    return template | swaps.select(b, a) << keys.ID_BITS | swaps.select(a, b)


def set_changed(counters: Words) -> None:
    with counters.writer.if_then(counters.atomic_load(Counter.CHANGED).equals(0)):
        counters.atomic_store(Counter.CHANGED, 1)


def look_up(slots: Words, bits: Word, key: Word) -> Word:
    """Return a key's e-class in a hash table, or 0. The table must not be full, or be written meanwhile."""
    script = key.writer
    slot, found = script.variable(home_slot(key, bits)), script.variable(0)
    with script.while_true():
        stored = slots[slot * SLOT_WORDS]
        found.set(slots[slot * SLOT_WORDS + 1])
        script.break_if(stored.equals(key) | stored.equals(0))
        slot.set(slot + 1 & _last_slot(bits))
    return script.word(found)


def insert(slots: Words, bits: Word, key: Word, counters: Words) -> tuple[Word, Word]:
    """Insert a key, and return its slot and whether it was new. The slot is invalid if the table is full."""
    script = key.writer
    slot, stored = script.variable(home_slot(key, bits)), script.variable(1)
    with script.for_range(1, _last_slot(bits) + 2) as probes:
        stored.set(slots.atomic_load(slot * SLOT_WORDS))
        with script.if_then(stored.equals(0)):
            stored.set(slots.compare_and_swap(slot * SLOT_WORDS, key))
        script.break_if(stored.equals(key) | stored.equals(0))
        with script.if_then((probes & _PROBES_BETWEEN_POLLS - 1).equals(0)):
            script.break_if(counters.atomic_load(Counter.IS_FULL).differs(0))
        slot.set(slot + 1 & _last_slot(bits))
    return script.word(slot), stored.equals(0)


def find(parents: Ids, start: Operand) -> Word:
    """Find a class's union-find root, with path halving. A root's parent is 0; parents have smaller ids."""
    script = parents.writer
    current = script.variable(start)
    with script.while_true():
        parent = parents.atomic_load(current)
        script.break_if(parent.equals(0))
        grandparent = parents.atomic_load(parent)
        with script.if_then(grandparent.differs(0)):
            parents.atomic_store(current, grandparent)
        current.set(grandparent.equals(0).select(parent, grandparent))
    return script.word(current)


def union(parents: Ids, first: Word, second: Word, counters: Words) -> None:
    script = parents.writer
    low, high = script.variable(first), script.variable(second)
    with script.while_true():
        script.break_if(low.equals(high))
        roots = find(parents, low), find(parents, high)
        low.set(roots[0].umin(roots[1]))
        high.set(roots[0].umax(roots[1]))
        script.break_if(low.equals(high))
        with script.if_then(parents.compare_and_swap(high, low).equals(0)):
            set_changed(counters)
            high.set(low)


def home_slot(key: Word, bits: Word) -> Word:
    return hashed(key) >> key.writer.word(64) - bits


def _last_slot(bits: Word) -> Word:
    return (bits.writer.word(1) << bits) - 1

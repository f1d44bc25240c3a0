"""What the kernels share: keys, hash tables and the union-find. No thread ever waits for another."""

from enum import IntEnum

from alkajit.codegen.llvm.script import Ids, Operand, Word, Words
from alkajit.egraph import keys

SLOT_WORDS = 2  # a key, or 0, and its class
_MULTIPLIER = 0x9E3779B97F4A7C15
_PROBES_BETWEEN_LOOKS = 32


class Counter(IntEnum):
    """Positions in an array of words. What many threads read lies apart from what many add to."""

    ROWS = 0
    CLASSES = 1
    PAIRS = 2
    CHANGED = 4
    IS_FULL = 8
    ENDLESS_RULE = 9  # its number, from 1
    COUNT = 12


def mixed(word: Word) -> Word:
    """Its high bits are a signature."""
    product = word * _MULTIPLIER
    return (product ^ product >> 32) * _MULTIPLIER


def packed(template: Word, a: Word, b: Word) -> Word:
    swaps: Word = keys.commutes(template) & (b < a)
    return template | swaps.choose(b, a) << keys.ID_BITS | swaps.choose(a, b)


def note_change(counters: Words) -> None:
    with counters.script.when(counters.peek(Counter.CHANGED).equals(0)):
        counters.poke(Counter.CHANGED, 1)


def look_up(slots: Words, bits: Word, key: Word) -> Word:
    """The class, or 0, in a table that nobody writes. Such a table always has an empty slot."""
    script = key.script
    slot, found = script.variable(home(key, bits)), script.variable(0)
    with script.repeat():
        held = slots[slot * SLOT_WORDS]
        found.set(slots[slot * SLOT_WORDS + 1])
        script.leave_if(held.equals(key) | held.equals(0))
        slot.set(slot + 1 & _last_slot(bits))
    return script.word(found)


def insert(slots: Words, bits: Word, key: Word, counters: Words) -> tuple[Word, Word]:
    """The key's slot, and whether this thread put it there. The slot is void once the table is full."""
    script = key.script
    slot, held = script.variable(home(key, bits)), script.variable(1)
    with script.each(1, _last_slot(bits) + 2) as probes:
        held.set(slots.peek(slot * SLOT_WORDS))
        with script.when(held.equals(0)):
            held.set(slots.claim(slot * SLOT_WORDS, key))
        script.leave_if(held.equals(key) | held.equals(0))
        with script.when((probes & _PROBES_BETWEEN_LOOKS - 1).equals(0)):
            script.leave_if(counters.peek(Counter.IS_FULL).differs(0))
        slot.set(slot + 1 & _last_slot(bits))
    return script.word(slot), held.equals(0)


def find(parents: Ids, start: Operand) -> Word:
    """A root's parent is 0. Every other is smaller than its child, so the walk ends."""
    script = parents.script
    current = script.variable(start)
    with script.repeat():
        parent = parents.peek(current)
        script.leave_if(parent.equals(0))
        grandparent = parents.peek(parent)
        with script.when(grandparent.differs(0)):
            parents.poke(current, grandparent)
        current.set(grandparent.equals(0).choose(parent, grandparent))
    return script.word(current)


def unite(parents: Ids, first: Word, second: Word, counters: Words) -> None:
    script = parents.script
    low, high = script.variable(first), script.variable(second)
    with script.repeat():
        script.leave_if(low.equals(high))
        roots = find(parents, low), find(parents, high)
        low.set(roots[0].least(roots[1]))
        high.set(roots[0].greatest(roots[1]))
        script.leave_if(low.equals(high))
        with script.when(parents.claim(high, low).equals(0)):
            note_change(counters)
            high.set(low)


def home(key: Word, bits: Word) -> Word:
    return mixed(key) >> key.script.word(64) - bits


def _last_slot(bits: Word) -> Word:
    return (bits.script.word(1) << bits) - 1

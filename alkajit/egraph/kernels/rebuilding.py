"""The kernels that merge equal rows, and pack what is left. Each is the body for one index."""

from collections.abc import Callable

from alkajit.codegen.llvm.script import Ids, Word, Words
from alkajit.egraph import keys
from .sets import SLOT_WORDS, Counter, find, insert, packed, unite


def join(index: Word, pairs: Ids, parents: Ids, counters: Words) -> None:
    unite(parents, pairs[index * 2], pairs[index * 2 + 1], counters)


def merge(index: Word, source: Words, slots: Words, bits: Word, parents: Ids, counters: Words) -> None:
    """Move a slot's row into a new table, under its children's representatives."""
    script, key = index.script, source[index * SLOT_WORDS]
    with script.when(key.differs(0)):
        owner = find(parents, source[index * SLOT_WORDS + 1])
        slot, is_new = insert(slots, bits, _renamed(key, lambda child: find(parents, child)), counters)
        with script.when(is_new):
            counters.update("add", Counter.ROWS, 1)
        # The first to name the class need not be the one that put the key there.
        rival = slots.claim(slot * SLOT_WORDS + 1, owner)
        with script.when(rival.differs(0)):
            unite(parents, rival, owner, counters)


def tally(index: Word, slots: Words, sizes: Ids, counters: Words) -> None:
    """Count a slot's row in its class's size."""
    script, owner = index.script, slots[index * SLOT_WORDS + 1]
    with script.when((slots[index * SLOT_WORDS] >> keys.OP_SHIFT).equals(keys.PAIR)):
        counters.update("add", Counter.PAIRS, 1)
    with script.when(owner.differs(0)), script.when(sizes.update("add", owner, 1).equals(0)):
        counters.update("add", Counter.CLASSES, 1)


def number(index: Word, sizes: Ids, spans: Ids, counters: Words) -> None:
    """A class gets its new id in place of its size, and room for its rows: a span that is empty so far."""
    size = sizes[index]
    with index.script.when(size.differs(0)):
        sizes[index] = new = counters.update("add", Counter.CLASSES, 1) + 1
        spans[new * 2] = spans[new * 2 + 1] = counters.update("add", Counter.ROWS, size)


def place(
    index: Word,
    source: Words,
    numbers: Ids,
    spans: Ids,
    row_keys: Words,
    owners: Ids,
    slots: Words,
    bits: Word,
    counters: Words,
) -> None:
    """Put a slot's row, under the new ids, at the end of its class's span and into the new table."""
    key = source[index * SLOT_WORDS]
    with index.script.when(key.differs(0)):
        key, owner = _renamed(key, numbers.__getitem__), numbers[source[index * SLOT_WORDS + 1]]
        row = spans.update("add", owner * 2 + 1, 1)
        row_keys[row], owners[row] = key, owner
        slots[insert(slots, bits, key, counters)[0] * SLOT_WORDS + 1] = owner


def carry_facts(index: Word, old: Ids, parents: Ids, numbers: Ids, new: Ids) -> None:
    with index.script.when((facts := old[index]).differs(0)):
        new.update("or", numbers[find(parents, index)], facts)


def carry_handles(index: Word, old: Ids, parents: Ids, numbers: Ids, new: Ids) -> None:
    new[index] = numbers[find(parents, old[index])]


def _renamed(key: Word, rename: Callable[[Word], Word]) -> Word:
    """What is no child counts as class 0, which every renaming keeps."""
    op, a, b = keys.fields(key)
    child = (op >= keys.PAIR).choose(a, 0)
    return packed(key ^ child << keys.ID_BITS ^ b, rename(child), rename(b))

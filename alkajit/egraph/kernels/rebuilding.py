"""The kernels that restore congruence and compact the e-graph. Each function is one thread's work."""

from collections.abc import Callable

from alkajit.codegen.llvm.script import Ids, Word, Words
from alkajit.egraph import keys
from .sets import SLOT_WORDS, Counter, find, insert, packed, union


def union_pairs(index: Word, pairs: Ids, parents: Ids, counters: Words) -> None:
    union(parents, pairs[index * 2], pairs[index * 2 + 1], counters)


def merge(index: Word, source: Words, slots: Words, bits: Word, parents: Ids, counters: Words) -> None:
    """Rehash one e-node into a new table with canonical children, and merge the classes of duplicates."""
    script, key = index.writer, source[index * SLOT_WORDS]
    with script.if_then(key.differs(0)):
        eclass = find(parents, source[index * SLOT_WORDS + 1])
        slot, is_new = insert(slots, bits, _renamed(key, lambda child: find(parents, child)), counters)
        with script.if_then(is_new):
            counters.atomic_rmw("add", Counter.ENODES, 1)
        # The thread that stores the class first need not be the one that stored the key.
        other = slots.compare_and_swap(slot * SLOT_WORDS + 1, eclass)
        with script.if_then(other.differs(0)):
            union(parents, other, eclass, counters)


def count_sizes(index: Word, slots: Words, sizes: Ids, counters: Words) -> None:
    """Count a slot's e-node towards the size of its class."""
    script, eclass = index.writer, slots[index * SLOT_WORDS + 1]
    with script.if_then((slots[index * SLOT_WORDS] >> keys.OP_SHIFT).equals(keys.PAIR)):
        counters.atomic_rmw("add", Counter.PAIRS, 1)
    with script.if_then(eclass.differs(0)), script.if_then(sizes.atomic_rmw("add", eclass, 1).equals(0)):
        counters.atomic_rmw("add", Counter.CLASSES, 1)


def renumber(index: Word, sizes: Ids, spans: Ids, counters: Words) -> None:
    """Give one e-class a new dense id, written over its size, and reserve a range for its e-nodes."""
    size = sizes[index]
    with index.writer.if_then(size.differs(0)):
        sizes[index] = new = counters.atomic_rmw("add", Counter.CLASSES, 1) + 1
        spans[new * 2] = spans[new * 2 + 1] = counters.atomic_rmw("add", Counter.ENODES, size)


def compact(
    index: Word,
    source: Words,
    new_ids: Ids,
    spans: Ids,
    enodes: Words,
    eclasses: Ids,
    slots: Words,
    bits: Word,
    counters: Words,
) -> None:
    """Renumber one e-node's ids, and add it to its class's range and to the new hashcons table."""
    key = source[index * SLOT_WORDS]
    with index.writer.if_then(key.differs(0)):
        key, eclass = _renamed(key, new_ids.__getitem__), new_ids[source[index * SLOT_WORDS + 1]]
        position = spans.atomic_rmw("add", eclass * 2 + 1, 1)
        enodes[position], eclasses[position] = key, eclass
        slots[insert(slots, bits, key, counters)[0] * SLOT_WORDS + 1] = eclass


def remap_facts(index: Word, old: Ids, parents: Ids, new_ids: Ids, new: Ids) -> None:
    with index.writer.if_then((facts := old[index]).differs(0)):
        new.atomic_rmw("or", new_ids[find(parents, index)], facts)


def remap_handles(index: Word, old: Ids, parents: Ids, new_ids: Ids, new: Ids) -> None:
    new[index] = new_ids[find(parents, old[index])]


def _renamed(key: Word, rename: Callable[[Word], Word]) -> Word:
    """Map a key's children through `rename`. A missing child counts as class 0, which must map to itself."""
    op, a, b = keys.fields(key)
    child = (op >= keys.PAIR).select(a, 0)
    return packed(key ^ child << keys.ID_BITS ^ b, rename(child), rename(b))

"""The e-matching kernel: a backtracking interpreter of `bytecode`, which also applies the matches.

It matches only the frozen snapshot. Fresh e-nodes go into a second table, whose slots give their class ids.
"""

from enum import IntEnum

from alkajit.codegen.llvm.script import Ids, Word, Words
from alkajit.egraph import keys
from .sets import SLOT_WORDS, Counter, home_slot, insert, look_up, packed, set_changed, union

REGISTERS = 192  # they fit the stack that every GPU thread has anyway
_CPU_BATCH = 32  # matches whose lookups are prefetched together. A GPU hides latency with other threads.
_VISITS_BETWEEN_POLLS = 256  # between checks of whether another thread has filled the table
MAX_VISITS = 2**26  # to e-nodes, by one rule from one root, so that every launch ends
ZERO, ROOT, ROOT_CURSOR = 0, 1, 2  # registers. A cursor is followed by its end.


class Opcode(IntEnum):
    """An opcode of the e-matching bytecode, with operands x, y and z. Failure backtracks to the last NEXT."""

    NEXT = 0  # load the children of cursor x's next matching e-node into registers z and z + 1
    YIELD = 1  # save the match, which is the y registers listed from word x of the code, and backtrack
    SCAN = 2  # start cursor z on the e-nodes of class x
    COMPARE = 3  # fail unless x equals y
    LOOKUP = 4  # load the class of the e-node with children x and y into z, or fail
    GUARD = 5  # fail unless class x has the facts y
    ADD_FACTS = 6  # add the facts y to class x at once, so such rules run apart from the others
    # These actions follow YIELD, and run on the saved matches.
    BUILD = 7  # like LOOKUP, but create the e-node if it is missing
    UNION = 8  # merge the root's class with y


class Field(IntEnum):
    """The offsets of the 64-bit fields of one bytecode instruction."""

    CODE, X, Y, Z, BACK = range(5)
    TEMPLATE, MASK = 5, 6
    STEP = 7  # a cursor's stride: 1 also visits each e-node with its children swapped, and 2 does not
    IS_SPLIT = 8  # whether the cursor's scan is divided among the lanes of one root
    COUNT = 9


class EntryField(IntEnum):
    """The offsets of the fields of a rule's header: the keys that its root matches, and where its code is."""

    TEMPLATE, MASK, START, ACTIONS, IS_SPLIT, COUNT = range(6)


class Tally(IntEnum):
    """The offsets of a dry run's per-rule counts of changes and scanned e-nodes. They follow `Counter`."""

    CHANGES, VISITS, COUNT = range(3)


def match(
    index: Word,
    lane_bits: Word,
    entries: Words,
    rule_count: Word,
    code: Words,
    enodes: Words,
    eclasses: Ids,
    spans: Ids,
    facts: Ids,
    slots: Words,
    bits: Word,
    fresh: Words,
    fresh_bits: Word,
    first_fresh: Word,
    limit: Word,
    parents: Ids,
    counters: Words,
) -> None:
    """E-match all rules at one root e-node and apply them. All threads add at most `limit` e-nodes.

    If `first_fresh` is 0, it is a dry run: it counts each rule's changes, until the rule has scanned `limit`
    e-nodes.
    """
    script, root = index.writer, index >> lane_bits
    lane, key, applies = index - (root << lane_bits), enodes[root], first_fresh.differs(0)
    registers = Ids(script, script.stack_memory(4 * REGISTERS))
    registers[ZERO], registers[ROOT], registers[ROOT_CURSOR + 1] = 0, eclasses[root], root * 2 + 2
    batch = 1 if script.is_for_gpu else _CPU_BATCH
    saved = Ids(script, script.stack_memory(4 * REGISTERS * batch, "kept")) if batch > 1 else registers
    at, count, changes, visits = (script.variable(0) for _ in range(4))

    def field(name: Field, instruction: Word = at) -> Word:
        return code[instruction + name]

    def advance(x: Word, z: Word) -> Word:
        """Execute a NEXT, and return whether it found an e-node."""
        cursor, found = script.variable(registers[x]), script.variable(0)
        end, stride = registers[x + 1], field(Field.STEP) << lane_bits * field(Field.IS_SPLIT)
        template, mask = field(Field.TEMPLATE), field(Field.MASK)
        with script.while_true():
            script.break_if(cursor >= end)
            candidate, is_swapped = enodes[cursor >> 1], (cursor & 1).differs(0)
            cursor.set(cursor + stride)
            visits.set(visits + x.differs(ROOT_CURSOR).select(1, 0))
            with script.if_then((candidate & mask).equals(template)):
                _, a, b = keys.fields(candidate)
                registers[z], registers[z + 1] = is_swapped.select(b, a), is_swapped.select(a, b)
                found.set((is_swapped & a.equals(b)).select(0, 1))
                script.break_if(found.differs(0))
        registers[x] = cursor
        return found.differs(0)

    def step() -> None:
        """Execute the instruction at `at`, and then go to the next one, or backtrack if it failed."""
        operation, x, y, z = map(field, (Field.CODE, Field.X, Field.Y, Field.Z))
        holds = script.variable(script.word(0).differs(0))
        with script.if_then(operation.equals(Opcode.NEXT)):
            holds.set(advance(x, z))
        with script.if_then(operation.equals(Opcode.YIELD)):
            if batch > 1:
                with script.for_range(x, x + y) as listed:
                    saved[code[listed] * batch + count] = registers[code[listed]]
            count.set(count + 1)
        with script.if_then(operation >= Opcode.SCAN):
            with script.if_then(operation.equals(Opcode.SCAN)):
                offset = lane * field(Field.IS_SPLIT) * field(Field.STEP)
                registers[z] = spans[registers[x] * 2] * 2 + offset
                registers[z + 1] = spans[registers[x] * 2 + 1] * 2
                holds.set(1)
            with script.if_then(operation.equals(Opcode.COMPARE)):
                holds.set(registers[x].equals(registers[y]))
            with script.if_then(operation.equals(Opcode.LOOKUP)):
                wanted = packed(field(Field.TEMPLATE), registers[x], registers[y])
                registers[z] = found = look_up(slots, bits, wanted)
                holds.set(found.differs(0))
            with script.if_then(operation >= Opcode.GUARD):
                is_known = (facts.atomic_load(registers[x]) & y).equals(y)
                holds.set(is_known & operation.equals(Opcode.GUARD))
                with script.if_then(~is_known & operation.equals(Opcode.ADD_FACTS)):
                    facts.atomic_rmw("or", registers[x], y)
                    set_changed(counters)
        at.set(holds.select(at + Field.COUNT, field(Field.BACK)))

    def class_of(wanted: Word, may_be_frozen: Word) -> Word:
        """Return an e-node's class, adding the e-node if it is new. A dry run counts it, and returns 0."""
        found = script.variable(0)
        with script.if_then(may_be_frozen):
            found.set(look_up(slots, bits, wanted))
        with script.if_then(found.equals(0)):
            changes.set(changes + 1)
            with script.if_then(applies):
                slot, is_new = insert(fresh, fresh_bits, wanted, counters)
                found.set(first_fresh + slot)
                parents.prefetch(found)
                with script.if_then(is_new):
                    fresh[slot * SLOT_WORDS + 1] = found
                    with script.if_then(counters.atomic_rmw("add", Counter.ENODES, 1) >= limit):
                        counters.atomic_store(Counter.IS_FULL, 1)
                        at.set(0)
        return found

    def act(first: Word) -> None:
        """Build the rule's right side for each saved match, and merge it with the root's class."""
        action = script.variable(first)
        with script.while_true():
            x, y, z = (field(name, action) * batch for name in (Field.X, Field.Y, Field.Z))
            template = field(Field.TEMPLATE, action)
            script.break_if(field(Field.CODE, action).equals(Opcode.UNION))
            if batch > 1:
                with script.for_range(0, count) as i:
                    wanted = packed(template, saved[x + i], saved[y + i])
                    slots.prefetch(home_slot(wanted, bits) * SLOT_WORDS)
                    with script.if_then(applies):
                        fresh.prefetch(home_slot(wanted, fresh_bits) * SLOT_WORDS)
            with script.for_range(0, count) as i:
                a, b = saved[x + i], saved[y + i]
                saved[z + i] = class_of(packed(template, a, b), ~applies | (a.umax(b) < first_fresh))
            action.set(action + Field.COUNT)
        with script.for_range(0, count) as i, script.if_then((built := saved[y + i]).differs(eclasses[root])):
            changes.set(changes + built.umin(1))
            with script.if_then(applies):
                union(parents, eclasses[root], built, counters)

    with script.for_range(0, rule_count) as rule:
        entry, tally = rule * EntryField.COUNT, rule * Tally.COUNT + Counter.COUNT
        fits = (key & entries[entry + EntryField.MASK]).equals(entries[entry + EntryField.TEMPLATE])
        has_work = lane.equals(0) | entries[entry + EntryField.IS_SPLIT].differs(0)
        with (
            script.if_then(fits & has_work & (key >> keys.OP_SHIFT).differs(keys.PAIR)),
            script.if_then(applies | (counters.atomic_load(tally + Tally.VISITS) < limit)),
        ):
            script.break_if(counters.atomic_load(Counter.IS_FULL).differs(0))
            at.set(entries[entry + EntryField.START])
            changes.set(0)
            visits.set(0)
            registers[ROOT_CURSOR] = root * 2
            next_poll = script.variable(_VISITS_BETWEEN_POLLS)
            with script.while_true():
                count.set(0)
                with script.while_true():
                    step()
                    script.break_if(at.equals(0) | count.equals(batch) | (visits >= next_poll))
                with script.if_then(count.differs(0)):
                    act(entries[entry + EntryField.ACTIONS])
                script.break_if(at.equals(0))
                with script.if_then(visits >= next_poll):
                    is_runaway = visits >= MAX_VISITS
                    script.break_if(is_runaway | counters.atomic_load(Counter.IS_FULL).differs(0))
                    next_poll.set(visits + _VISITS_BETWEEN_POLLS)
            with script.if_then(applies & (visits >= MAX_VISITS)):
                counters.atomic_store(Counter.RUNAWAY_RULE, rule + 1)
                counters.atomic_store(Counter.IS_FULL, 1)
            for name, total in ((Tally.CHANGES, changes), (Tally.VISITS, visits)):
                with script.if_then(~applies & total.differs(0)):
                    counters.atomic_rmw("add", tally + name, total)


def collect(
    index: Word, fact: Word, enodes: Words, eclasses: Ids, facts: Ids, found: Words, counters: Words
) -> None:
    """List the leaves that have a fact, and the other e-nodes whose children all have it."""
    key, eclass = enodes[index], eclasses[index]
    op, a, b = keys.fields(key)
    last = op.equals(keys.LEAF).select(eclass, b)
    with index.writer.if_then((facts[(op >= keys.PAIR).select(a, last)] & facts[last] & fact).differs(0)):
        slot = counters.atomic_rmw("add", Counter.ENODES, 1) * SLOT_WORDS
        found[slot], found[slot + 1] = key, eclass

"""The kernel that matches rules against frozen rows, and applies them. It interprets `bytecode`.

New rows go into a table of their own, where a row's class follows from its slot.
"""

from enum import IntEnum

from alkajit.codegen.llvm.script import Ids, Word, Words
from alkajit.egraph import keys
from .sets import SLOT_WORDS, Counter, home, insert, look_up, note_change, packed, unite

REGISTERS = 192  # they fit the stack that every GPU thread has anyway
_CPU_BATCH = 32  # matches whose rows are fetched together. A GPU has other threads to run meanwhile.
_VISITS_BETWEEN_LOOKS = 256  # at whether another thread has filled the table
MOST_VISITS = 2**26  # to rows, by one rule from one root, so that every launch ends
ZERO, ROOT, ROOT_CURSOR = 0, 1, 2  # registers. A cursor is followed by its end.


class Code(IntEnum):
    """x, y and z are an instruction's operands. One that fails goes back to the last NEXT."""

    NEXT = 0  # registers z and z + 1 get the children of the next fitting row at cursor x
    KEEP = 1  # the match, by the y registers that are listed from word x of the code on. Then it fails.
    OPEN = 2  # cursor z gets the rows of class x
    SAME = 3  # fails unless x is y
    PROBE = 4  # z gets the class of the row with children x and y, or it fails
    GUARD = 5  # fails unless class x has the facts y
    NOTE = 6  # class x gets the facts y at once, so such rules run apart from the others
    # These follow KEEP, and run on the matches that were kept.
    BUILD = 7  # as PROBE, but it makes the row if need be
    UNION = 8  # of the root and y


class Field(IntEnum):
    """The words of an instruction. A cursor has two places for each row, the second with swapped children."""

    CODE, X, Y, Z, BACK = range(5)
    TEMPLATE, MASK = 5, 6
    STEP = 7  # of a cursor
    IS_SPLIT = 8  # whether a row's lanes share that cursor's places
    COUNT = 9


class Entry(IntEnum):
    """The words that list a rule."""

    TEMPLATE, MASK, START, ACTIONS, IS_SPLIT, COUNT = range(6)


class Tally(IntEnum):
    """The words of each rule, after the counters."""

    CHANGES, VISITS, COUNT = range(3)


def match(
    index: Word,
    lane_bits: Word,
    entries: Words,
    rule_count: Word,
    code: Words,
    row_keys: Words,
    owners: Ids,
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
    """All rules on one row. `limit` is that of the fresh rows.

    With `first_fresh` 0 it changes nothing, and tallies each rule until its visits to rows pass the limit.
    """
    script, row = index.script, index >> lane_bits
    lane, key, applies = index - (row << lane_bits), row_keys[row], first_fresh.differs(0)
    registers = Ids(script, script.stack_memory(4 * REGISTERS))
    registers[ZERO], registers[ROOT], registers[ROOT_CURSOR + 1] = 0, owners[row], row * 2 + 2
    batch = 1 if script.is_for_gpu else _CPU_BATCH
    kept = Ids(script, script.stack_memory(4 * REGISTERS * batch, "kept")) if batch > 1 else registers
    at, count, changes, visits = (script.variable(0) for _ in range(4))

    def field(name: Field, instruction: Word = at) -> Word:
        return code[instruction + name]

    def advance(x: Word, z: Word) -> Word:
        """Carry out a NEXT, and say whether it found a row."""
        cursor, found = script.variable(registers[x]), script.variable(0)
        end, stride = registers[x + 1], field(Field.STEP) << lane_bits * field(Field.IS_SPLIT)
        template, mask = field(Field.TEMPLATE), field(Field.MASK)
        with script.repeat():
            script.leave_if(cursor >= end)
            held, is_swapped = row_keys[cursor >> 1], (cursor & 1).differs(0)
            cursor.set(cursor + stride)
            visits.set(visits + x.differs(ROOT_CURSOR).choose(1, 0))
            with script.when((held & mask).equals(template)):
                _, a, b = keys.fields(held)
                registers[z], registers[z + 1] = is_swapped.choose(b, a), is_swapped.choose(a, b)
                found.set((is_swapped & a.equals(b)).choose(0, 1))
                script.leave_if(found.differs(0))
        registers[x] = cursor
        return found.differs(0)

    def step() -> None:
        """Carry out the instruction `at`, and move on or go back."""
        operation, x, y, z = map(field, (Field.CODE, Field.X, Field.Y, Field.Z))
        holds = script.variable(script.word(0).differs(0))
        with script.when(operation.equals(Code.NEXT)):
            holds.set(advance(x, z))
        with script.when(operation.equals(Code.KEEP)):
            if batch > 1:
                with script.each(x, x + y) as listed:
                    kept[code[listed] * batch + count] = registers[code[listed]]
            count.set(count + 1)
        with script.when(operation >= Code.OPEN):
            with script.when(operation.equals(Code.OPEN)):
                offset = lane * field(Field.IS_SPLIT) * field(Field.STEP)
                registers[z] = spans[registers[x] * 2] * 2 + offset
                registers[z + 1] = spans[registers[x] * 2 + 1] * 2
                holds.set(1)
            with script.when(operation.equals(Code.SAME)):
                holds.set(registers[x].equals(registers[y]))
            with script.when(operation.equals(Code.PROBE)):
                registers[z] = found = look_up(
                    slots, bits, packed(field(Field.TEMPLATE), registers[x], registers[y])
                )
                holds.set(found.differs(0))
            with script.when(operation >= Code.GUARD):
                is_known = (facts.peek(registers[x]) & y).equals(y)
                holds.set(is_known & operation.equals(Code.GUARD))
                with script.when(~is_known & operation.equals(Code.NOTE)):
                    facts.update("or", registers[x], y)
                    note_change(counters)
        at.set(holds.choose(at + Field.COUNT, field(Field.BACK)))

    def class_of(wanted: Word, may_be_frozen: Word) -> Word:
        """Of a row, which is made if need be. A dry run only counts that, and gives 0."""
        found = script.variable(0)
        with script.when(may_be_frozen):
            found.set(look_up(slots, bits, wanted))
        with script.when(found.equals(0)):
            changes.set(changes + 1)
            with script.when(applies):
                slot, is_new = insert(fresh, fresh_bits, wanted, counters)
                found.set(first_fresh + slot)
                parents.prefetch(found)
                with script.when(is_new):
                    fresh[slot * SLOT_WORDS + 1] = found
                    with script.when(counters.update("add", Counter.ROWS, 1) >= limit):
                        counters.poke(Counter.IS_FULL, 1)
                        at.set(0)
        return found

    def act(first: Word) -> None:
        """Carry out each BUILD, and then the UNION, for all the matches that were kept."""
        action = script.variable(first)
        with script.repeat():
            x, y, z = (field(name, action) * batch for name in (Field.X, Field.Y, Field.Z))
            template = field(Field.TEMPLATE, action)
            script.leave_if(field(Field.CODE, action).equals(Code.UNION))
            if batch > 1:
                with script.each(0, count) as one:
                    wanted = packed(template, kept[x + one], kept[y + one])
                    slots.prefetch(home(wanted, bits) * SLOT_WORDS)
                    with script.when(applies):
                        fresh.prefetch(home(wanted, fresh_bits) * SLOT_WORDS)
            with script.each(0, count) as one:
                a, b = kept[x + one], kept[y + one]
                kept[z + one] = class_of(packed(template, a, b), ~applies | (a.greatest(b) < first_fresh))
            action.set(action + Field.COUNT)
        with script.each(0, count) as one, script.when((made := kept[y + one]).differs(owners[row])):
            changes.set(changes + made.least(1))
            with script.when(applies):
                unite(parents, owners[row], made, counters)

    with script.each(0, rule_count) as rule:
        entry, tally = rule * Entry.COUNT, rule * Tally.COUNT + Counter.COUNT
        fits = (key & entries[entry + Entry.MASK]).equals(entries[entry + Entry.TEMPLATE])
        has_work = lane.equals(0) | entries[entry + Entry.IS_SPLIT].differs(0)
        with (
            script.when(fits & has_work & (key >> keys.OP_SHIFT).differs(keys.PAIR)),
            script.when(applies | (counters.peek(tally + Tally.VISITS) < limit)),
        ):
            script.leave_if(counters.peek(Counter.IS_FULL).differs(0))
            at.set(entries[entry + Entry.START])
            changes.set(0)
            visits.set(0)
            registers[ROOT_CURSOR] = row * 2
            next_look = script.variable(_VISITS_BETWEEN_LOOKS)
            with script.repeat():
                count.set(0)
                with script.repeat():
                    step()
                    script.leave_if(at.equals(0) | count.equals(batch) | (visits >= next_look))
                with script.when(count.differs(0)):
                    act(entries[entry + Entry.ACTIONS])
                script.leave_if(at.equals(0))
                with script.when(visits >= next_look):
                    script.leave_if((visits >= MOST_VISITS) | counters.peek(Counter.IS_FULL).differs(0))
                    next_look.set(visits + _VISITS_BETWEEN_LOOKS)
            with script.when(applies & (visits >= MOST_VISITS)):
                counters.poke(Counter.ENDLESS_RULE, rule + 1)
                counters.poke(Counter.IS_FULL, 1)
            for name, total in ((Tally.CHANGES, changes), (Tally.VISITS, visits)):
                with script.when(~applies & total.differs(0)):
                    counters.update("add", tally + name, total)


def pick(
    index: Word, fact: Word, row_keys: Words, owners: Ids, facts: Ids, picked: Words, counters: Words
) -> None:
    """List the leaves that have a fact, and the other rows whose children all have it."""
    key, owner = row_keys[index], owners[index]
    op, a, b = keys.fields(key)
    last = op.equals(keys.LEAF).choose(owner, b)
    with index.script.when((facts[(op >= keys.PAIR).choose(a, last)] & facts[last] & fact).differs(0)):
        slot = counters.update("add", Counter.ROWS, 1) * SLOT_WORDS
        picked[slot], picked[slot + 1] = key, owner

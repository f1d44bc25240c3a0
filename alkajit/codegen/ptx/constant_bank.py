"""Moves the float64 constants of PTX into the constant bank.

An immediate holds only the upper half of a float64. For a wide constant, whose lower half is not 0, ptxas
spends two more instructions at each use.
"""

import re
from collections import Counter

_WIDE = re.compile(r"\b0d([0-9A-F]{8}(?!0{8})[0-9A-F]{8})\b")
_PRIVATE_FUNCTION = re.compile(r"^\.func [^;{]*\{\n(?s:.*?)^\}", re.MULTILINE)
_CALLS = 8  # of such a function, roughly


def move_constants(ptx: str, most: int) -> str:
    """Move at most so many constants, which are those used most often."""
    lines = ptx.split("\n")
    # Only instructions are indented.
    candidates = [number for number, line in enumerate(lines) if "0d" in line and line[0] == "\t"]
    counts = Counter(bits for number in candidates for bits in _WIDE.findall(lines[number]))
    counts.update(_WIDE.findall("".join(_PRIVATE_FUNCTION.findall(ptx))) * _CALLS)
    most_used = {bits for bits, _ in counts.most_common(most)}
    slots = {bits: slot for slot, bits in enumerate(filter(most_used.__contains__, counts))}
    if not slots:
        return ptx
    loads: list[str] = []

    def register(constant: re.Match[str]) -> str:
        if constant[1] not in slots:
            return constant[0]
        name = f"%wide{len(loads)}"
        loads.append(f".reg .b64 {name}; ld.const.b64 {name}, [wide_constants+{8 * slots[constant[1]]}];")
        return name

    for number in candidates:
        loads.clear()
        line = _WIDE.sub(register, lines[number])
        lines[number] = f"\t{{ {' '.join(loads)}\n{line} }}" if loads else line
    table = f".const .align 16 .b64 wide_constants[{len(slots)}] = {{0x{', 0x'.join(slots)}}};"
    return "\n".join(lines).replace(".address_size 64\n", f".address_size 64\n\n{table}\n", 1)

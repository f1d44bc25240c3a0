"""Moves the float64 constants of PTX into the constant bank.

An instruction holds only the upper half of a float64. For any other constant, ptxas spends two more
instructions at each use.
"""

import re

_WIDE = re.compile(r"\b0d([0-9A-F]{8}(?!0{8})[0-9A-F]{8})\b")
_MOST_CONSTANTS = 2**16 // 8


def move_constants(ptx: str) -> str:
    slots: dict[str, int] = {}  # by the constant's bits

    def rewrite(line: str) -> str:
        loads: list[str] = []

        def register(constant: re.Match[str]) -> str:
            if constant[1] not in slots and len(slots) == _MOST_CONSTANTS:
                return constant[0]
            name, slot = f"%wide{len(loads)}", slots.setdefault(constant[1], len(slots))
            loads.append(f".reg .b64 {name}; ld.const.b64 {name}, [wide_constants+{8 * slot}];")
            return name

        line = _WIDE.sub(register, line)
        return f"\t{{ {' '.join(loads)}\n{line} }}" if loads else line

    # Only instructions are indented.
    ptx = "\n".join(rewrite(line) if "0d" in line and line[0] == "\t" else line for line in ptx.split("\n"))
    if not slots:
        return ptx
    table = f".const .align 16 .b64 wide_constants[{len(slots)}] = {{0x{', 0x'.join(slots)}}};"
    return ptx.replace(".address_size 64\n", f".address_size 64\n\n{table}\n", 1)

"""Joins the PTX of a kernel's modules into one text."""

import re
from collections.abc import Sequence

_END_OF_HEADER = ".address_size 64\n"
_DECLARATION = re.compile(r"^\.extern (\.func[^;]*;)", re.MULTILINE)
# A function or a variable that is neither visible nor external. The lines inside functions are indented.
_PRIVATE = re.compile(
    r"^\.(?:func\s+(?:\([^)]*\)\s*)?|(?:global|const|shared) (?:\.align \d+ )?\.\w+ )([\w$]+)", re.MULTILINE
)


def join(modules: Sequence[str]) -> str:
    """Give each module's private names its number, and declare what the modules call in one another."""
    if len(modules) == 1:
        return modules[0]
    declarations: dict[str, None] = {}
    bodies = []
    for number, module in enumerate(modules):
        header, _, body = module.partition(_END_OF_HEADER)
        declarations |= dict.fromkeys(f".visible {found}\n" for found in _DECLARATION.findall(body))
        if names := "|".join(map(re.escape, set(_PRIVATE.findall(body)))):
            body = re.sub(rf"(?<![\w$%])(?:{names})(?![\w$])", rf"\g<0>${number}", body)
        bodies.append(_DECLARATION.sub("", body))
    return "".join([header, _END_OF_HEADER, "\n", *declarations, *bodies])

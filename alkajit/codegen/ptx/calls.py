"""Makes the parts of a kernel cheaper to call, as far as the assembler's version of CUDA allows.

This is done just before assembling, so that the PTX which users see still loads on older drivers.
"""

import re

from alkajit.codegen.llvm.marks import ARGUMENT_MARK, PART_PREFIX

OWN_CONVENTION_VERSION = 13000

_VERSION = re.compile(r"^\.version (\d+)\.(\d+)", re.MULTILINE)
_TARGET = re.compile(r"^\.target sm_(\d+)", re.MULTILINE)
_ARGUMENT_LOAD = re.compile(rf"ld(\.b\d+ \S+) \[(\S+)\+(\d+)\]; {ARGUMENT_MARK}")
_FROM_CONSTANT_BANK = r"{ .reg .b64 %at; cvta.to.param.u64 %at, \2; ld.param::entry\1 [%at+\3]; }"
_SIGNATURE = re.compile(rf"\.func\s+(\([^)]*\)\s*)?{PART_PREFIX}\w+\s*\([^)]*\)")
# By default a function saves most of the registers that it uses, and passes few values in them.
_PRESERVED_REGISTERS = 4


def have_own_convention(cuda_version: int, capability: int) -> bool:
    """Whether a part can choose its calling convention. If not, most of its arguments go by the stack."""
    return cuda_version >= OWN_CONVENTION_VERSION and capability >= 80


def tuned(ptx: str, cuda_version: int) -> str:
    """Rewrite a module for an assembler of this version: 12030 for 12.3.

    The calling convention may change, so all modules of a kernel must get the same version.
    """
    version, target = _VERSION.search(ptx), _TARGET.search(ptx)
    if not version or not target or cuda_version < 12030:
        return ptx
    ptx, needed = _ARGUMENT_LOAD.sub(_FROM_CONSTANT_BANK, ptx), (8, 3)
    if have_own_convention(cuda_version, int(target[1])):
        ptx, needed = _SIGNATURE.sub(rf"\g<0> .abi_preserve {_PRESERVED_REGISTERS}", ptx), (9, 0)
    major, minor = max(needed, (int(version[1]), int(version[2])))
    return ptx.replace(version[0], f".version {major}.{minor}", 1)

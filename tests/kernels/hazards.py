"""Finds, in a Hopper kernel's machine code, writes to registers that the tensor cores may still be reading.

A product of a warp group runs on by itself until a later instruction waits for it. Neither Triton nor the assembler
always keeps its operand intact until then, and the wrong results that follow depend on timing.
"""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"^\s*(?:/\*\w+\*/)?\s*(?:@!?U?P\d+\s+)?(\.L_x_\d+:|[A-Z].*;)", re.M)
_WRITE_NO_REGISTER = ("ST", "LDGSTS", "RED", "R2UR", "R2P", "ISETP", "FSETP", "CCTL")


def _instructions(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return _INSTRUCTION.findall(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def _in_order(lines):
    """Each loop is taken twice."""
    labels, taken, at = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}, set(), 0
    while at < len(lines):
        yield lines[at]
        if (jump := re.match(r"BRA.*`\((\S+)\)", lines[at])) and labels[jump[1]] < at and at not in taken:
            taken.add(at)
            at = labels[jump[1]]
        at += 1


def _written(line):
    if line.startswith(_WRITE_NO_REGISTER) or not (found := re.match(r"(\S+) (?:P\w+, )?R(\d+)", line)):
        return set()
    width = 4 if ".128" in found[1] else 2 if re.search(r"\.64|WIDE|CS2R", found[1]) else 1
    return set(range(int(found[2]), int(found[2]) + width))


def overwritten_operands(cubin):
    """The instructions that do so."""
    running, found = [set()], set()  # the operands of each group of products, the last of which is still open
    for line in _in_order(_instructions(cubin)):
        if product := re.match(r"\wGMMA\S* R\d+, (?:R(\d+))?", line):
            running[-1] |= set(range(int(product[1]), int(product[1]) + 4)) if product[1] else set()
            running += [set()] * ("gsb0" in line)
        elif wait := re.match(r"WARPGROUP\.DEPBAR.*, (0x\w+)", line):
            running = running[-int(wait[1], 16) - 1 :]
        elif _written(line) & set().union(*running):
            found.add(line)
    return sorted(found)

"""Reading Hopper's machine code for a race that a GPU shows only now and then, and that its sanitizer does not see."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,5})\*/\s+(?:@!?U?P\w+ )?(.*?) *;")


def operand_races(binary):
    """The instructions in loops that overwrite a register which an MMA in flight has as its first operand."""
    tools = Path(triton.knobs.nvidia.cuobjdump.path).parent
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        listing = subprocess.check_output([tools / "cuobjdump", "-sass", file.name], text=True, env={"PATH": tools})
    races = []
    for function in listing.split("Function :")[1:]:
        code = {int(address, 16): text for address, text in _INSTRUCTION.findall(function)}
        for end, text in code.items():
            if (branch := re.fullmatch(r"BRA (0x\w+)", text)) and (start := int(branch[1], 16)) < end:
                races += _races_in([code[address] for address in range(start, end, 16)] * 2)
    return sorted(set(races))


def _races_in(instructions):
    groups, uncommitted = [], set()
    for text in instructions:
        if mma := re.match(r"[HQ]GMMA\S* R\d+, (?:R(\d+), )?gdesc", text):
            uncommitted |= _registers(mma[1], 4) if mma[1] else set()
            if "gsb0" in text:
                groups, uncommitted = [*groups, uncommitted], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (0x\w+)", text):
            groups = groups[max(len(groups) - int(wait[1], 16), 0) :]
        elif write := re.match(r"(?!ST|BAR)(\S+) (?:P\w+, )?R(\d+)", text):
            count = 4 if re.search(r"\.128|LDSM.*\.4", write[1]) else 2 if re.search(r"\.64|WIDE|CS2R", write[1]) else 1
            if _registers(write[2], count) & uncommitted.union(*groups):
                yield text


def _registers(first, count):
    return set(range(int(first), int(first) + count))

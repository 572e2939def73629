"""Reads the kernels' machine code out of the built extension."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# The kernels that use tensor cores, and the matrix products in one step of their main loops.
PRODUCTS = {"sum_split": 1, "weigh_keys": 1, "attend_to_split": 2, "differentiate_queries": 3, "differentiate_keys": 4}


@dataclass(frozen=True)
class Kernel:
    """One instance of a kernel's template."""

    name: str
    dtype: str | None
    head_dim: int | None
    resources: dict  # REG, STACK, SHARED (static only) and LOCAL
    instructions: list  # of (address, opcode, operands)

    def count(self, start=0, stop=float("inf")):
        """How often each opcode, without its modifiers, stands between two addresses."""
        return Counter(opcode.split(".")[0] for address, opcode, _ in self.instructions if start <= address <= stop)

    def main_loop(self):
        """`count` for the shortest loop that has a tensor-core instruction; empty if there is none."""
        branches = [(address, operands) for address, opcode, operands in self.instructions if opcode.startswith("BRA")]
        loops = [self.count(int(re.search(r"0x\w+", operands)[0], 16), address) for address, operands in branches]
        return min((loop for loop in loops if loop["HMMA"]), key=Counter.total, default=Counter())


def tool_folders():
    """Where to look for cuobjdump and nvdisasm: their wheels, then PATH."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [
        path for root in (wheels.submodule_search_locations if wheels else ()) for path in Path(root).glob("*/bin")
    ]
    return os.pathsep.join([*map(str, folders), os.environ["PATH"]])


def has_tools():
    return all(shutil.which(tool, path=tool_folders()) for tool in ("cuobjdump", "nvdisasm"))


@cache
def read_kernels(library, architecture):
    def dump(option):
        command = ["cuobjdump", option, "-arch", architecture, library]
        return subprocess.check_output(command, env=os.environ | {"PATH": tool_folders()}, text=True)

    resources = dict(re.findall(r"Function (\S+):\n(.*)", dump("-res-usage")))
    kernels = []
    for listing in dump("-sass").split("Function : ")[1:]:
        symbol = listing.split()[0]
        demangled = subprocess.check_output(["c++filt", symbol], text=True)
        name = re.search(r"namespace\)::(\w+)", demangled)[1]
        shape = re.search(r"<divid::gpu::(B?Float16), (64|128)>", demangled)
        used = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", resources[symbol])}
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)(.*?);", listing)
        instructions = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
        kernels.append(Kernel(name, shape and shape[1], shape and int(shape[2]), used, instructions))
    return kernels

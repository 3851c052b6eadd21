"""Compiles a kernel's text as host C, and runs it with every access checked."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.cuda_simulator.errors import require

LAUNCHER = Path(__file__).with_name("launcher.c")
FLAGS = ["-std=gnu11", "-O1", "-Wall", "-Werror", "-Wno-unknown-pragmas", "-fno-strict-aliasing"]
# The compiler cannot see that a word is stored only where it was loaded.
FLAGS += ["-Wno-uninitialized", "-shared", "-fPIC"]


@functools.cache
def build(source):
    name, parameters = re.search(r"\nKERNEL (\w+)\((.*?)\)", source.decode(), re.DOTALL).groups()
    macros = [f"-DNAME={name}", f"-DBUFFERS={parameters.count('*')}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.h").write_bytes(source.replace(b'extern "C"', b""))
        library = os.path.join(folder, "kernel.so")
        compiler = os.environ.get("CC", "cc").split()
        command = [*compiler, *FLAGS, *macros, "-I", folder, LAUNCHER, "-o", library]
        subprocess.run(command, check=True)
        # It keeps the GIL, because the state of a launch is in globals.
        built = ctypes.PyDLL(library)
    built.launch.restype = ctypes.c_char_p
    return built


def signature(library):
    """Return how many buffers the kernel takes, and the size of its plan."""
    return [ctypes.c_int.in_dll(library, name).value for name in ("buffer_count", "plan_size")]


class Launch:
    """One call of a kernel: `spans` are the bytes that it may touch, and `run` runs it."""

    def __init__(self, library, memory, device, grid, block, arguments):
        (blocks,), (threads,), (*addresses, plan) = grid, block, arguments
        require(0 < blocks * threads < 2**32, f"HIP refuses a grid of {blocks} x {threads}")
        require(
            all(isinstance(address, np.uint64) for address in addresses)
            and isinstance(plan, np.ndarray)
            and plan.size == 1,
            f"CuPy would not pass {arguments!r} as the kernel expects them",
        )
        given, expected = [len(addresses), plan.nbytes], signature(library)
        require(given == expected, f"{given} buffers and bytes of plan, not {expected}")
        self.spans = [memory.device_span(device, int(address)) for address in addresses]
        bounds = [(s.data.ctypes.data, s.data.ctypes.data + len(s.data)) for s in self.spans]
        packed = np.array(bounds, np.uint64).tobytes()
        self._launch = functools.partial(library.launch, blocks, threads, packed, plan.tobytes())

    def run(self):
        complaint = self._launch()
        require(not complaint, complaint and complaint.decode())

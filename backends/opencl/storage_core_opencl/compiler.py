"""Builds programs for one device, and tells a compiler that builds nothing from a faulty program.

A driver can list a device and copy to it, yet build no kernel: PoCL does so on a processor that is
newer than its LLVM.
"""

import gc
import itertools
import warnings
from typing import cast

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache
from storage_core_gpu.cache import cached

from storage_core_opencl.errors import may_run_out_of_memory

_TRIVIAL_PROGRAM = "kernel void trivial(global int *target) { *target = 1; }"
_BUILD_FAILURES: dict[int, str] = {
    cl.status_code.BUILD_PROGRAM_FAILURE: "BUILD_PROGRAM_FAILURE",
    cl.status_code.COMPILER_NOT_AVAILABLE: "COMPILER_NOT_AVAILABLE",
}
_CURE = (
    "Install a current OpenCL driver; for a CPU on Debian or Ubuntu, run "
    "`sudo apt install pocl-opencl-icd`."
)


class Compiler:
    """The `Compiler` capability, and the way in which the plugin builds every program."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._probed = False
        self._problem: str | None = None
        self._refusals = itertools.count()

    def build(self, source: str) -> cl.Program | None:
        """Return the built program, or None if the driver builds none. The first None warns."""
        if self._problem is None:
            try:
                return self._build_cached(source)
            except cl.Error as error:
                if error.code not in _BUILD_FAILURES or self.problem() is None:
                    raise
        if next(self._refusals) == 0:
            # PyOpenCL's errors are reference cycles, which would keep our callers' storages alive.
            gc.collect()
            name = self._context.devices[0].name.strip()
            warnings.warn(f"OpenCL device {name!r}: {self._problem}", RuntimeWarning, stacklevel=1)
        return None

    @may_run_out_of_memory
    def problem(self) -> str | None:
        if not self._probed:
            try:
                self._compile(_TRIVIAL_PROGRAM)
            except cl.Error as error:
                if error.code not in _BUILD_FAILURES:
                    raise
                self._problem = (
                    f"The driver builds no kernels ({_cause(error)}), so conversions and strided "
                    f"copies go through the host, which is slower. {_CURE}"
                )
            self._probed = True
        return self._problem

    def _build_cached(self, source: str) -> cl.Program:
        (device,) = self._context.devices
        if has_src_build_cache(device):
            return self._compile(source)
        key = source, device.name, device.driver_version, device.platform.version
        binary = cached(key, lambda: self._compile(source).binaries[0])
        try:
            program: cl.Program = cl.Program(self._context, [device], [binary]).build()
        except cl.Error:  # Some drivers cannot load their own binaries.
            return self._compile(source)
        return program

    def _compile(self, source: str) -> cl.Program:
        # PyOpenCL's own cache is turned off, because it raises when it cannot use its folder.
        program: cl.Program = cl.Program(self._context, source).build(cache_dir=cast(str, False))
        return program


def _cause(error: cl.Error) -> str:
    """Pick the compiler's first complaint out of the build log, or else name the error code."""
    for line in str(error).splitlines():
        if complaint := line.partition("error:")[2].strip():
            return complaint
    return _BUILD_FAILURES[error.code]

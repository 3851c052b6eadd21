"""Builds the C extension: once for every CPython from 3.11 on, and apart for free-threaded ones."""

import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

# The strided loops are written for the vectorizer, which signed wrapping would hold back.
# Full debugging information would slow the build.
GNU_FLAGS = ["-std=gnu11", "-O3", "-g1", "-fno-wrapv"]


class BuildWithFlags(build_ext):
    def build_extension(self, extension: Extension) -> None:
        match self.compiler.compiler_type:
            case "msvc":
                extension.extra_compile_args = ["/std:c11", "/experimental:c11atomics"]
            case "mingw32":
                # GCC spills AVX registers as if Windows aligned the stack for them.
                extension.extra_compile_args = [*GNU_FLAGS, "-Wa,-muse-unaligned-vector-move"]
                extension.extra_link_args = ["-static-libgcc"]
            case _:
                extension.extra_compile_args = [*GNU_FLAGS, "-fvisibility=hidden", "-pthread"]
                extension.extra_link_args = ["-pthread", "-lm"]
        super().build_extension(extension)


native = Extension(
    "storage_core_cpu._native",
    sources=sorted(glob("csrc/*/*.c")),
    depends=sorted(glob("csrc/*/*.h")),
    include_dirs=["csrc"],
    # On Windows, Python's headers do not say by themselves that there is no GIL.
    define_macros=[("Py_LIMITED_API", "0x030B0000") if STABLE_ABI else ("Py_GIL_DISABLED", "1")],
    py_limited_api=STABLE_ABI,
)

setup(
    ext_modules=[native],
    cmdclass={"build_ext": BuildWithFlags},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)

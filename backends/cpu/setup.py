"""Builds the C extension once for every CPython from 3.11 on."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "storage_core_cpu._native",
    sources=sorted(glob("csrc/*/*.c")),
    depends=sorted(glob("csrc/*/*.h")),
    include_dirs=["csrc"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # The strided loops are written for the vectorizer, which signed wrapping would hold back.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g1",
        "-fno-wrapv",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})

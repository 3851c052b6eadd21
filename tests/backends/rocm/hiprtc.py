"""Compiles the kernels with real hiprtc, which needs no GPU: `nox -s hip`.

Usage: python -m tests.backends.rocm.hiprtc FOLDER_OF_ROCM
"""

import ctypes
import re
import sys

from storage_core_gpu.plans import DTYPES
from storage_core_gpu.runtime.launcher import text_of
from storage_core_rocm.backend import RocmDevice

from tests.backends.gpu import variants

ARCHITECTURES = ("gfx90a", "gfx942", "gfx1100")


def compile_for(hiprtc, text, architecture):
    """Return the compiler's log, and its code."""
    program = ctypes.c_void_p()
    hiprtc.hiprtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.hip", 0, None, None)
    options = [f"--offload-arch={architecture}", *RocmDevice.options]
    array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    hiprtc.hiprtcCompileProgram(program, len(options), array)

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value + 1)
        getattr(hiprtc, f"hiprtcGet{what}")(program, result)
        return result.raw

    log, code = fetch("ProgramLog").strip(b"\0\n ").decode(), fetch("Code")
    hiprtc.hiprtcDestroyProgram(ctypes.byref(program))
    return log, code


def main(folder):
    hiprtc = ctypes.CDLL(f"{folder}/lib/libhiprtc.so")
    names = list(DTYPES)
    # Each dtype is once a source and once a target.
    pairs = [*zip(names, names[7:] + names[:7], strict=True), ("float32", "float16")]
    kernels = variants.copies() | variants.conversions(pairs)
    for architecture in ARCHITECTURES:
        for name, variant in kernels.items():
            log, code = compile_for(hiprtc, text_of(variant, RocmDevice), architecture)
            case = f"{name} for {architecture}"
            assert not log, f"{case}: {log}"
            # A text in which hiprtc sees no kernel compiles too, so look for its descriptor.
            assert f"{variant.name}.kd".encode() in code, f"{case} has no kernel"
            # The metadata is MessagePack, where a small number is one byte.
            scratch = re.search(rb"\.private_segment_fixed_size(.)", code, re.DOTALL)[1]
            assert scratch == b"\0", f"{case} spills"
        print(f"{architecture}: {len(kernels)} kernels compiled, and none spills. Nothing ran.")


if __name__ == "__main__":
    main(sys.argv[1])

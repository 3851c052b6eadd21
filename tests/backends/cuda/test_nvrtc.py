"""What real NVRTC makes of the kernels. It needs no GPU, and says nothing of their speed on one."""

import functools
import re
from types import SimpleNamespace

import pytest

from tests.support.parts import need_module

CudaDevice = need_module("storage_core_cuda.backend").CudaDevice
text_of = need_module("storage_core_gpu.runtime.launcher").text_of
variants = need_module("tests.backends.gpu.variants")

# The instruction that each pair must use on sm_90.
INSTRUCTIONS = {
    ("float32", "float16"): "cvt.rn.f16.f32",
    ("float16", "float32"): "cvt.f32.f16",
    ("float32", "bfloat16"): "cvt.rn.bf16.f32",
    ("float16", "bfloat16"): "cvt.rn.bf16.f32",
    ("bfloat16", "float8_e4m3fn"): "cvt.rn.satfinite.e4m3x2.f32",
    ("float16", "float8_e5m2"): "cvt.rn.satfinite.e5m2x2.f32",
    ("float64", "float32"): "cvt.rn.f32.f64",
    ("int64", "float32"): "cvt.rn.f32.s64",
}
KERNELS = variants.copies() | variants.conversions(INSTRUCTIONS)
SIXTEEN_BYTES = r"(\.nc)?\.(v4\.[usbf]32|v2\.[usbf]64|v8\.[usb]16)"


@functools.cache
def compiled(variant, architecture="sm_90"):
    nvrtc = need_module("cupy.cuda").nvrtc
    program = nvrtc.createProgram(text_of(variant, CudaDevice), "kernel.cu", [], [])
    try:
        options = [f"-arch={architecture}", "--ptxas-options=-v", *CudaDevice.options]
        nvrtc.compileProgram(program, options)
        log, ptx = nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
        return SimpleNamespace(log=log, ptx=ptx, cubin=nvrtc.getCUBIN(program))
    finally:
        nvrtc.destroyProgram(program)


def assert_lean(variant, architecture="sm_90"):
    kernel = compiled(variant, architecture)
    assert set(re.findall(rb"\.text\.(\w+)\0", kernel.cubin)) == {variant.name.encode()}
    assert "warning" not in kernel.log
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in kernel.log
    assert int(re.search(r"Used (\d+) registers", kernel.log)[1]) <= 64
    assert not re.search(r"\b(div|rem)\.|\.local|\.ftz", kernel.ptx)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_needs_no_header_never_divides_and_never_spills(name):
    assert_lean(KERNELS[name])


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
def test_older_cards_get_only_the_instructions_that_they_have(architecture):
    assert_lean(KERNELS["any pair"], architecture)


@pytest.mark.soak
def test_every_pair_compiles_to_a_lean_kernel_with_16_byte_accesses():
    for variant in set(variants.conversions().values()) - {KERNELS["any pair"]}:
        assert_lean(variant)
        assert re.search(rf"(ld|st)\.global{SIXTEEN_BYTES}", compiled(variant).ptx), variant


@pytest.mark.parametrize(
    "name", ["fill", "strided 16", "batch 16", *map(" to ".join, INSTRUCTIONS)]
)
def test_memory_moves_16_bytes_at_a_time(name):
    ptx = compiled(KERNELS[name]).ptx
    assert re.search(rf"st\.global{SIXTEEN_BYTES}", ptx)
    assert name == "fill" or re.search(rf"ld\.global{SIXTEEN_BYTES}", ptx)


@pytest.mark.parametrize("pair", INSTRUCTIONS, ids=" to ".join)
def test_a_conversion_uses_the_hardwares_instruction(pair):
    assert INSTRUCTIONS[pair] in compiled(KERNELS[" to ".join(pair)]).ptx


@pytest.mark.parametrize("size", variants.SIZES)
def test_a_tile_has_a_spare_column_and_no_access_narrower_than_a_bank(size):
    kernel = compiled(KERNELS[f"transpose {size}"])
    slots = max(4 // size, 1) * 32 * 33
    assert f"{slots * max(size, 4)} bytes smem" in kernel.log
    assert not re.search(r"(ld|st)\.(shared|global)\S*\.[usb](8|16)\b", kernel.ptx)

"""Every kernel set decodes quantized weights to the bits of gguf, NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from tests.backends.cpu.blocks import MIB, UNTOUCHED, fenced_target, holding, noise
from tests.backends.cpu.hard_values import bits_of
from tests.support.parts import need_module

FLOATS = ["float16", "bfloat16", "float32", "float64"]
FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
CODES = [FP4, FP8, "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
# The shape, the block and the origin.
TILES = {
    "one element pair": ((1, 2), (1, 1), (0, 0)),
    "per tensor": ((37, 90), (2**62, 2**62), (2**62 - 40, 5)),
    "per row": ((301, 6), (1, 6), (0, 0)),
    "per column": ((5, 1030), (5, 1), (0, 0)),
    "partial blocks": ((300, 522), (128, 128), (0, 0)),
    "cut blocks": ((131, 1234), (128, 128), (127, 61)),
    "odd blocks": ((50, 74), (3, 11), (2, 10)),
    "mxfp4": ((70, 2880), (1, 32), (0, 0)),
    "nvfp4": ((9, 112), (1, 16), (0, 6)),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Noise has NaNs, and overflows.


@pytest.fixture
def check(backend, kernels):
    """Give a function that compares a decoding with float32 values. A NaN's payload is free."""

    def check(decode, values, dtype, *arguments, skew=0):
        expected = values.reshape(-1).astype(dtype)
        with fenced_target(backend, expected.nbytes, skew) as (_, _, raw):
            assert decode(raw, dtype, *arguments) is None
        got = raw.view(dtype)
        differ = bits_of(got) != bits_of(expected)
        assert (np.isnan(got[differ]) & np.isnan(expected[differ])).all(), dtype

    return check


def scaled_tile(encoding, shape, block, origin):
    """Return the products of random codes and scales, and the arguments that follow the dtype."""
    source = noise(shape[0] * shape[1] // (2 if encoding == FP4 else 1))
    codes = np.stack([source & 15, source >> 4], axis=1) if encoding == FP4 else source
    rows, columns = ((np.arange(n) + o) // b for n, b, o in zip(shape, block, origin, strict=True))
    grid = (rows[-1] + 1, columns[-1] + 1)
    scales = np.random.default_rng(0).standard_normal(grid, np.float32)
    # Scales of any bits make products that overflow, and subnormal ones.
    scales.flat[1::3] = noise(4 * scales.size).view(np.float32)[1::3]
    values = codes.view(getattr(ml_dtypes, encoding)).astype(np.float32).reshape(shape)
    return values * scales[rows][:, columns], (source, encoding, scales, shape, block, origin)


@pytest.mark.parametrize("encoding", ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize(("blocks", "skew"), [(1, 0), (7, 1), (4099, 8)])
def test_blocks_decode_as_gguf_decodes_them(native, check, encoding, blocks, skew):
    gguf = need_module("gguf")
    kind = gguf.GGMLQuantizationType[encoding]
    source = noise(blocks * gguf.GGML_QUANT_SIZES[kind][1] + skew)[skew:]
    values = gguf.dequantize(source, kind)
    for dtype in FLOATS:
        check(native.decode_blocks, values, dtype, source, encoding, skew=skew)


@pytest.mark.parametrize("encoding", CODES)
@pytest.mark.parametrize("tile", TILES)
def test_codes_are_multiplied_by_the_scale_of_their_block(native, check, encoding, tile):
    values, arguments = scaled_tile(encoding, *TILES[tile])
    for skew, dtype in enumerate(FLOATS):
        check(native.decode_scaled, values, dtype, *arguments, skew=skew)


@pytest.mark.parametrize(("dtype", "skew"), [("float32", 0), ("float64", 0), ("float64", 8)])
def test_a_result_that_outgrows_the_cache_is_whole(native, check, dtype, skew):
    rows = 37 * MIB // np.dtype(dtype).itemsize // 1001
    values, arguments = scaled_tile(FP8, (rows, 1001), (128, 128), (0, 0))
    check(native.decode_scaled, values, dtype, *arguments, skew=skew)


def test_subnormal_products_survive_a_thread_that_flushes_them(native, kernels):
    torch = need_module("torch")
    target, tiny, one = np.zeros(1, np.float32), np.float32([1e-40]), b"\x38"
    assert torch.set_flush_denormal(True)
    try:
        native.decode_scaled(target, "float32", one, FP8, tiny, (1, 1), (1, 1), (0, 0))
    finally:
        torch.set_flush_denormal(False)
    assert target.tobytes() == tiny.tobytes()


def test_blocks_of_the_backend_serve_as_buffers_and_nothing_is_no_work(native, backend):
    codes = np.arange(-16, 16, dtype=np.int8)
    source = holding(backend, np.concatenate([np.float16([0.5]).view(np.int8), codes]))
    target = backend.allocate(0, 128)
    native.decode_blocks(target=target, dtype="float32", source=source, encoding="Q8_0")
    assert np.array_equal(np.frombuffer(target, np.float32), codes / 2)
    assert native.decode_blocks(bytearray(), "float32", b"", "Q8_0") is None
    assert (
        native.decode_scaled(bytearray(), "float32", b"", FP8, b"", (3, 0), (2, 2), (1, 1)) is None
    )


def outcome(decode, arguments):
    """Return what a call that must write nothing returns or raises."""
    target = np.full(128, UNTOUCHED, np.uint8)
    try:
        return decode(**{"target": target, "dtype": "float32"} | arguments)
    except Exception as error:
        return type(error)
    finally:
        assert (target == UNTOUCHED).all()


SHARED = np.zeros(128, np.uint8)
WRONG_FOR_BOTH = [
    ({"dtype": "int32"}, NotImplemented),
    ({"dtype": FP8}, NotImplemented),
    ({"dtype": "complex64"}, NotImplemented),
    ({"encoding": "Q2_K"}, NotImplemented),
    ({"dtype": np.float32}, TypeError),
    ({"encoding": 8}, TypeError),
    ({"source": None}, TypeError),
    ({"source": bytes(31)}, ValueError),
    ({"source": bytes(35)}, ValueError),
    ({"dtype": "float64"}, ValueError),
    ({"target": bytearray(129)}, ValueError),
    ({"target": bytes(128)}, BufferError),
    ({"target": memoryview(bytearray(256))[::2]}, BufferError),
]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        *WRONG_FOR_BOTH,
        ({"encoding": FP8}, NotImplemented),
        ({"target": SHARED, "source": SHARED[-34:]}, ValueError),
    ],
)
def test_wrong_blocks_are_refused_untouched(native, change, expected):
    arguments = {"source": bytes(34), "encoding": "Q8_0"}
    assert outcome(native.decode_blocks, arguments | change) is expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        *WRONG_FOR_BOTH,
        ({"encoding": "Q8_0"}, NotImplemented),
        ({"encoding": "float8_e8m0fnu"}, NotImplemented),
        ({"scales": bytes(16)}, ValueError),
        ({"origin": (1, 0)}, ValueError),
        ({"origin": (0, -1)}, ValueError),
        ({"block": (0, 4)}, ValueError),
        ({"shape": (-4, -8)}, ValueError),
        ({"shape": (2**62 + 4, 8), "block": (2**63 - 1, 4)}, ValueError),
        ({"shape": (32,)}, TypeError),
        ({"block": (4, 4.0)}, TypeError),
        ({"encoding": FP4, "source": bytes(16), "shape": (32, 1), "block": (16, 1)}, ValueError),
        ({"target": SHARED, "scales": SHARED[:8]}, ValueError),
    ],
)
def test_wrong_tiles_are_refused_untouched(native, change, expected):
    arguments = {"source": bytes(32), "encoding": FP8, "scales": bytes(8)}
    arguments |= {"shape": (4, 8), "block": (4, 4), "origin": (0, 0)}
    assert native.decode_scaled(bytearray(128), "float32", **arguments) is None
    assert outcome(native.decode_scaled, arguments | change) is expected

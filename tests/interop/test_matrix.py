"""Every dtype, to and from each library, and the table that the manual makes of it."""

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.dtypes import NAMES
from tests.interop.libraries import LIBRARIES, address_of, jax, pa
from tests.support.processes import ROOT

EXTENDED = ("bfloat16", *(name for name in NAMES if name.startswith("float8")))
NOT_IN_ARROW = (*EXTENDED, "complex64", "complex128")
NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
EXCEPTIONS = {
    "to JAX": dict.fromkeys(NARROWED, "narrowed"),
    "to Arrow": {"bool": "copied", **dict.fromkeys(NOT_IN_ARROW, "error")},
    "from Arrow": {"bool": "error", **dict.fromkeys(NOT_IN_ARROW, "no such type")},
}


def expected(column, dtype):
    return EXCEPTIONS.get(column, {}).get(dtype, "shared")


def sample(dtype):
    """Return values that each dtype holds exactly, and that no other reads the same from them."""
    if dtype == "float8_e8m0fnu":  # It holds only powers of two.
        return np.array([0.25, 1, 2, 8, 64]).astype(dtype)
    values = np.array([0, 1, 2, 3, 96])
    if not dtype.startswith(("uint", "bool")):
        values = values * [1, -1, 1, -1, 1]
    if "float" in dtype:
        values = values / 2
    return (values * (1 + 2j) if "complex" in dtype else values).astype(dtype)


def export(library, values):
    storage = sc.asstorage(values, copy=True)
    try:
        array = library.take(storage)
    except pa.ArrowNotImplementedError:
        return "error"
    assert array.tolist() == values.tolist()
    if library.dtype(array) != values.dtype.name:
        assert library.dtype(array) == NARROWED[values.dtype.name]
        return "narrowed"
    return "shared" if library.address(array) == address_of(storage) else "copied"


def import_from(library, values):
    try:
        array = library.make(values)
    except pa.ArrowNotImplementedError:
        return "no such type"
    try:
        tensor = sc.astensor(array)
    except sc.InvalidArgumentError:
        return "error"
    assert (tensor.dtype, tensor.to_numpy().tolist()) == (values.dtype, values.tolist())
    return "shared" if library.address(array) == address_of(tensor) else "copied"


@pytest.mark.parametrize("dtype", NAMES)
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_dtype_crosses_as_the_table_says(name, dtype):
    assert export(LIBRARIES[name], sample(dtype)) == expected(f"to {name}", dtype)
    assert import_from(LIBRARIES[name], sample(dtype)) == expected(f"from {name}", dtype)


def test_the_manual_shows_the_table():
    lines = (ROOT / "docs/exchange.md").read_text().splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith("| dtype |"))
    header, _, *rows = (
        [cell.strip(" `*") for cell in line.strip("|").split("|")]
        for line in lines[start : lines.index("", start)]
    )
    columns = [f"{direction} {name}" for name in LIBRARIES for direction in ("to", "from")]
    shown = [
        (dtype.strip(" `"), dict(zip(header[1:], cells, strict=True)))
        for dtypes, *cells in rows
        for dtype in dtypes.split(",")
    ]
    assert sorted(dtype for dtype, _ in shown) == sorted(NAMES)
    for dtype, cells in shown:
        # The manual says that the libraries without a column share every dtype.
        whole = dict.fromkeys(columns, "shared") | cells
        assert whole == {column: expected(column, dtype) for column in columns}


@pytest.mark.parametrize("dtype", NARROWED)
def test_jax_shares_wide_dtypes_once_they_are_enabled(dtype):
    with jax.enable_x64():
        assert export(LIBRARIES["JAX"], sample(dtype)) == "shared"


@pytest.mark.parametrize("dtype", [name for name in NAMES if name not in EXTENDED])
def test_numpy_shares_its_own_dtypes_through_dlpack_too(dtype):
    array = sample(dtype)
    back = np.from_dlpack(sc.from_dlpack(array))
    assert (back.dtype, back.ctypes.data) == (array.dtype, array.ctypes.data)


@pytest.mark.parametrize("dtype", EXTENDED)
@pytest.mark.parametrize(("origin", "target"), [("torch", "NumPy"), ("JAX", "torch")])
def test_small_floats_pass_from_one_library_to_another(origin, target, dtype):
    array = LIBRARIES[origin].make(sample(dtype))
    result = LIBRARIES[target].take(sc.astensor(array))
    assert LIBRARIES[target].address(result) == LIBRARIES[origin].address(array)
    assert result.tolist() == array.tolist()

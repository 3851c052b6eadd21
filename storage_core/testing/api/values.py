"""Every dtype, moved, filled and converted."""

from __future__ import annotations

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.dtypes import NAMES
from storage_core.testing.probe import DeviceTests
from storage_core.testing.rules import require_astype, require_holds
from storage_core.testing.samples import conversion_case, conversion_targets, is_complex, noise

WINDOWS = (slice(0, 1), slice(1, 4), slice(3, 70), slice(70, 71))


class ValueTests(DeviceTests):
    @pytest.mark.parametrize("dtype", NAMES)
    def test_any_window_moves_bit_for_bit(self, dtype: str) -> None:
        data, other = noise(71, dtype), noise(71, dtype, seed=1)
        storage, donor = self.upload(data), self.upload(other)
        for window in WINDOWS:
            count = len(data[window])
            require_holds(storage[window], data[window], "a download keeps every bit")
            require_holds(storage[window].clone(), data[window], "a clone keeps every bit")

            storage[window].copy_from(other[:count])
            data[window] = other[:count]
            require_holds(storage, data, "an upload changes exactly its window")

            storage[window].copy_from(donor[-count:])
            data[window] = other[-count:]
            require_holds(storage, data, "a copy on the device changes exactly its window")

    @pytest.mark.parametrize("dtype", NAMES)
    def test_any_window_can_be_filled(self, dtype: str) -> None:
        value = {"b": True, "c": 1.5 - 2j, "i": -3, "u": 201}.get(np.dtype(dtype).kind, -1.5)
        require_holds(
            sc.zeros(71, dtype, self.device), np.zeros(71, dtype), "zeros gives zero bytes"
        )
        full = sc.full(71, value, dtype, self.device)
        require_holds(full, np.full(71, value, dtype), "full repeats its value")
        for window in WINDOWS:
            data = noise(71, dtype)
            storage = self.upload(data)
            storage[window].fill(value)
            data[window] = value
            require_holds(storage, data, "fill changes exactly its window")

    def test_fill_keeps_the_sign_of_zero(self) -> None:
        storage = sc.full(5, -0.0, "float32", self.device)
        require_holds(storage, np.full(5, -0.0, "float32"), "fill writes the bits of its value")

    def test_fill_refuses_a_value_out_of_range(self) -> None:
        storage = sc.full(3, 1, "uint8", self.device)
        with pytest.raises(sc.InvalidArgumentError):
            storage.fill(256)
        assert storage.tolist() == [1, 1, 1]

    @pytest.mark.parametrize("source", NAMES)
    def test_every_conversion_matches_astype(self, source: str) -> None:
        for target in conversion_targets(source):
            values, expected = conversion_case(source, target)
            converted = self.upload(values)[1:].to(dtype=target)
            assert converted.device == sc.Device(self.device)
            require_astype(converted.to_numpy(), expected[1:], source)

    @pytest.mark.parametrize(("source", "target"), [("float32", "bfloat16"), ("int8", "float64")])
    def test_a_move_can_convert_on_the_way(self, source: str, target: str) -> None:
        values, expected = conversion_case(source, target)
        require_astype(sc.asstorage(values, target, self.device).to_numpy(), expected, source)
        require_astype(self.upload(values).to("cpu", target).numpy(), expected, source)

    def test_complex_does_not_convert_to_real(self) -> None:
        storage = sc.zeros(3, "complex64", self.device)
        for dtype in NAMES:
            if not is_complex(dtype):
                with pytest.raises(sc.UnsupportedDTypeError):
                    storage.to(dtype=dtype)

    def test_float64_is_rounded_once_on_its_way_to_bfloat16(self) -> None:
        storage = sc.asstorage([1 + 2**-8 + 2**-40], "float64", self.device)
        assert storage.to(dtype="bfloat16").to_numpy().astype(float).tolist() == [1.0078125]

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
    def test_a_nan_with_the_lowest_payload_stays_nan(self, dtype: str) -> None:
        nans = np.array([0x7F800001, 0xFF800001] * 20, "uint32").view("float32")
        with np.errstate(invalid="ignore"):
            assert np.isnan(self.upload(nans).to(dtype=dtype).to_numpy()).all()

    def test_big_endian_data_keeps_its_values(self) -> None:
        data = np.array([1, 2, 3], ">f4")
        assert sc.asstorage(data, device=self.device).tolist() == [1, 2, 3]
        with pytest.raises(sc.CopyRequiredError):
            sc.asstorage(data, device=self.device, copy=False)

    def test_a_strided_array_arrives_in_logical_order(self) -> None:
        matrix = np.arange(24, dtype="int16").reshape(4, 6)
        for data in (np.asfortranarray(matrix), matrix[::2, ::-3]):
            rule = "an array is flattened in logical order"
            require_holds(sc.asstorage(data, device=self.device), data.ravel(), rule)

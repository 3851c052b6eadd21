"""Strided Tensors made contiguous, moved and converted."""

from __future__ import annotations

import numpy as np
import pytest

import storage_core as sc
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.protocol.fast_paths import LAYOUTS
from storage_core.testing.rules import require_holds
from storage_core.testing.samples import Array, noise

GEOMETRIES = {
    **{
        name.removeprefix("pack "): (shape, strides, first)
        for name, (shape, _, _, strides, first) in LAYOUTS.items()
        if name.startswith("pack ")
    },
    "contiguous": ((3, 5), (5, 1), 1),
    "one column": ((70, 1), (71, 1), 4),
    "scalar": ((), (), 11),
    "empty": ((3, 0), (1, 3), 0),
}


def strided(data: Array, geometry: str, device: str) -> tuple[sc.Tensor, Array]:
    """Return a Tensor over a window of `data` on the device, and the array that it stands for."""
    shape, strides, first = GEOMETRIES[geometry]
    byte_strides = [stride * data.itemsize for stride in strides]
    array = np.ndarray(
        shape, data.dtype, data.view("u1"), (1 + first) * data.itemsize, byte_strides
    )
    return sc.Tensor(sc.asstorage(data, device=device, copy=True)[1:], shape, strides, first), array


class TensorTests(DeviceTests):
    @pytest.mark.parametrize("geometry", GEOMETRIES)
    def test_a_tensor_is_packed_in_logical_order(self, geometry: str) -> None:
        for dtype in ("float8_e5m2", "bfloat16", "float32", "int64", "complex128"):
            tensor, array = strided(noise(6000, dtype), geometry, self.device)
            require_holds(tensor, array, "a Tensor is downloaded in logical order")
            packed = tensor.contiguous()
            assert packed.is_contiguous
            assert packed.device == tensor.device
            require_holds(packed, array, "contiguous() keeps the logical order")

    @pytest.mark.parametrize("geometry", GEOMETRIES)
    def test_a_tensor_moves_and_converts_in_logical_order(self, geometry: str) -> None:
        data, rule = np.arange(6000, dtype="float32"), "Tensor.to keeps the logical order"
        tensor, array = strided(data, geometry, self.device)
        require_holds(tensor.cpu(), array, rule)
        require_holds(strided(data, geometry, "cpu")[0].to(self.device), array, rule)
        converted = tensor.to(dtype="float16")
        assert converted.is_contiguous
        require_holds(converted, array.astype("float16"), rule)

    def test_a_tensor_moves_to_a_sibling_device(self, probe: Probe) -> None:
        tensor, array = strided(noise(6000, "int16"), "mirrored", self.device)
        moved = tensor.to(probe.siblings()[0])
        assert moved.is_contiguous
        assert moved.device == sc.Device(probe.siblings()[0])
        require_holds(moved, array, "Tensor.to keeps the logical order")

    def test_indexing_a_tensor_follows_numpy(self) -> None:
        array = noise(4 * 5 * 6, "int32").reshape(4, 5, 6)
        tensor = sc.astensor(array, device=self.device)
        require_holds(
            tensor.permute(2, 0, 1)[::-2, 1:, 3].reshape(-1),
            array.transpose(2, 0, 1)[::-2, 1:, 3].reshape(-1),
            "indexing, permute and reshape follow NumPy",
        )

    def test_tensor_to_keeps_requires_grad_and_copies_only_when_it_must(self) -> None:
        tensor = sc.astensor(np.ones((2, 3), "float32"), device=self.device, requires_grad=True).T
        assert tensor.to(self.device) is tensor
        assert tensor.cpu().requires_grad
        assert tensor.to(dtype="bfloat16").requires_grad
        assert not tensor.to(dtype="int32").requires_grad

    @pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
    def test_a_write_changes_exactly_its_view(self, dtype: str) -> None:
        array, rule = noise(4 * 9 * 5, dtype).reshape(4, 9, 5), "a write changes exactly its view"
        tensor = sc.astensor(array, device=self.device, copy=True)
        row = noise(5, dtype, seed=1)
        tensor[:, 7], array[:, 7] = row, row
        tensor[::-2, :3, 1], array[::-2, :3, 1] = 3, 3
        tensor[1:, ::2], array[1:, ::2] = tensor[:-1, ::-2], array[:-1, ::-2].copy()
        require_holds(tensor, array, rule)

    @pytest.mark.parametrize("axis", [0, 1, 2])
    def test_take_and_put_move_exactly_their_pages(self, axis: int) -> None:
        array = noise(6 * 7 * 9, "int16").reshape(6, 7, 9)
        tensor, pages = (
            sc.astensor(array, device=self.device, copy=True),
            array.take([4, 0, 4], axis),
        )
        require_holds(tensor.take([4, 0, 4], axis), pages, "take follows NumPy")
        tensor.put([1, 5, 2], pages, axis)
        tensor.put([0, 3], tensor, axis, source_indices=[3, 0])
        moved = np.moveaxis(array, axis, 0)
        moved[[1, 5, 2]] = np.moveaxis(pages, axis, 0)
        moved[[0, 3]] = moved[[3, 0]]
        require_holds(tensor, array, "put changes exactly its pages")

    def test_a_spilled_tensor_comes_back_with_its_values(self) -> None:
        array = noise(3 * 1001, "int16").reshape(3, 1001)
        tensor = sc.astensor(array, device=self.device, copy=True)
        sc.spill(tensor)
        sc.empty_cache(self.device)
        require_holds(tensor.T.clone(), array.T, "a spilled allocation keeps its values")

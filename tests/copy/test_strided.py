"""How many bytes a strided Tensor moves, and how much memory it needs on the way."""

from unittest import mock

import numpy as np
import pytest

import storage_core as sc
from storage_core._copy import staging, strided, transfers
from storage_core.testing.samples import noise
from tests.support.parts import need_device, need_kernels, need_module


@pytest.fixture
def bare_device(install_backend):
    class Bare(need_module("storage_core_wgpu").WgpuBackend):
        def capability(self, index, protocol):
            return None

    return need_device(f"{install_backend(Bare)}:0")


def downloaded_by(work, device):
    before = sc.memory_stats(device).downloaded_bytes
    return work(), sc.memory_stats(device).downloaded_bytes - before


@pytest.mark.parametrize("device", ["opencl:0", "wgpu:0", "cuda:0"])
@pytest.mark.parametrize("key", [np.s_[:, 5], np.s_[::-1, 5], np.s_[:, 5:9], np.s_[::8]])
def test_columns_and_rows_are_downloaded_without_the_rest(device, key):
    matrix = noise(64 * 1000, "float32").reshape(64, 1000)
    part = sc.astensor(matrix, device=need_device(device))[key]
    values, nbytes = downloaded_by(part.to_numpy, device)
    assert values.tobytes() == matrix[key].tobytes()
    assert nbytes == values.nbytes


@pytest.mark.parametrize("device", ["opencl:0", "cuda:0"])
def test_a_device_with_a_kernel_packs_without_the_host(device):
    matrix = sc.Tensor(sc.zeros(600, device=need_kernels(device)), (20, 30))
    assert downloaded_by(matrix.T.contiguous, device)[1] == 0


def test_a_device_without_a_kernel_reads_close_elements_in_one_go(bare_device):
    matrix = noise(5000 * 8, "float32").reshape(5000, 8)
    column = sc.astensor(matrix, device=bare_device)[:, 0]
    values, nbytes = downloaded_by(column.to_numpy, bare_device)
    assert values.tobytes() == matrix[:, 0].tobytes()
    assert nbytes == matrix.nbytes - 7 * 4


def test_a_device_without_a_kernel_reads_a_large_transpose_in_few_calls(bare_device, monkeypatch):
    matrix = noise(2100 * 2100, "float32").reshape(2100, 2100)
    tensor = sc.astensor(matrix, device=bare_device)
    download = mock.Mock(wraps=transfers.download)
    monkeypatch.setattr(transfers, "download", download)
    assert tensor.T.tobytes() == matrix.T.tobytes()
    assert download.call_count == 2


@pytest.mark.parametrize("device", ["cpu", "opencl:0", "wgpu:0", "cuda:0"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_tensor_is_downloaded_through_little_device_memory(device, dtype, monkeypatch):
    need_device(device)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 2**13)  # A piece is two of these.
    monkeypatch.setattr(strided, "_FETCHED_PIECE", 4)
    array = np.arange(3 * 70 * 90, dtype="float32").reshape(3, 70, 90)
    tensor = sc.astensor(array, device=device)[:, ::-1].permute(0, 2, 1)
    result = sc.empty(array.size, dtype)
    sc.synchronize(device)
    sc.reset_peak(device)
    before = sc.memory_stats(device).peak_bytes
    result.copy_from(tensor if dtype == "float32" else tensor.to("cpu", dtype))
    assert result.tolist() == array[:, ::-1].transpose(0, 2, 1).ravel().tolist()
    if device != "cpu":
        assert sc.memory_stats(device).peak_bytes - before <= 2**14

"""What an inference engine does with a device, end to end. tests/gpu.sh runs these on a card."""

import numpy as np
import pytest

import storage_core as sc
from tests.backends.gpu.rig import noise
from tests.support.parts import need_device, need_module

MIB = 2**20


@pytest.fixture(params=["cuda:0", "opencl:0"])
def device(request):
    return need_device(request.param)


def test_a_cache_is_written_token_by_token_on_the_device(device):
    keys = noise(16 * 8 * 64).reshape(16, 8, 64).astype("float32")
    cache, resident = sc.zeros((8, 32, 64), "float16", device), sc.astensor(keys, device=device)
    downloaded = sc.memory_stats(device).downloaded_bytes
    for position in range(16):
        cache[:, position].copy_from(resident[position], convert=True)
    cache[:, 16:, ::2] = 1.5
    assert sc.memory_stats(device).downloaded_bytes == downloaded
    expected = np.zeros(cache.shape, "float16")
    expected[:, :16], expected[:, 16:, ::2] = keys.swapaxes(0, 1), 1.5
    assert cache.tobytes() == expected.tobytes()


def test_pages_are_swapped_in_moved_and_swapped_out(device):
    pages = noise(256 * 8192).reshape(256, 8192)
    host = sc.empty(pages.shape, "uint8", pinned_for=device)
    host.copy_from(pages)
    cache = sc.zeros((1024, 8192), "uint8", device)
    first, second = np.random.default_rng(0).permutation(1024)[:512].reshape(2, 256)
    cache.put(first, host, 0, non_blocking=True)
    cache.put(second, cache, 0, source_indices=first)
    assert cache.take(second, 0).tobytes() == pages.tobytes()


def test_an_event_orders_one_stream_after_another(device):
    source, target = sc.zeros(MIB, "int32", device), sc.zeros(MIB, "int32", device)
    with sc.stream(device) as producer:
        source.fill(7)
    with sc.stream(device) as consumer:
        consumer.wait(producer.record())
        target.copy_from(source)
        with sc.native(read=[source], write=[target]) as views:
            assert [view.stream for view in views] == [sc.current_stream(device).native] * 2
        event = consumer.record()
    event.synchronize()
    assert event.done()
    assert set(np.unique(target.to_numpy())) == {7}


def test_a_model_of_twice_the_limit_is_read_again_and_again(device):
    resident = sc.memory_stats(device).allocated_bytes
    sc.set_limit(device, resident + 9 * MIB, spill=True)
    try:
        layers = [sc.full(MIB, number, "int16", device) for number in range(8)]
        for _ in range(2):
            assert [layer.clone()[-1:].tolist() for layer in layers] == [[n] for n in range(8)]
            assert any(layer.is_spilled for layer in layers)
    finally:
        sc.set_limit(device, None)
    sc.spill(layers)
    sc.prefetch(layers)
    assert [set(np.unique(layer.to_numpy())) for layer in layers] == [{n} for n in range(8)]


def write_gguf(path, weights):
    writer = need_module("gguf").GGUFWriter(path, "test")
    for name, values in weights.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_torch(path, weights):
    torch = need_module("torch")
    torch.save({name: torch.from_numpy(values) for name, values in weights.items()}, path)


WRITERS = {
    "safetensors": sc.save,
    "gguf": write_gguf,
    "pt": write_torch,
    "npz": lambda path, weights: np.savez(path, **weights),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_checkpoint_loads_converted_sliced_and_into_place(device, tmp_path, suffix):
    weights = {name: noise(64 * 96, ord(name)).reshape(64, 96).astype("float16") for name in "abc"}
    path, target = tmp_path / f"model.{suffix}", sc.zeros((96, 64), "bfloat16", device).T
    WRITERS[suffix](path, weights)
    with sc.Checkpoint(path) as file:
        loaded = file.load(
            device, "float32", names=weights, slices={"b": np.s_[8:24, ::2]}, into={"c": target}
        )
    assert loaded["a"].tobytes() == weights["a"].astype("float32").tobytes()
    assert loaded["b"].tobytes() == weights["b"][8:24, ::2].astype("float32").tobytes()
    assert target.tobytes() == weights["c"].astype("bfloat16").tobytes()

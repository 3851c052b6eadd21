"""Storages on several devices, each beside the NumPy array that says what it must hold.

Views of a storage are modelled by views of its array, so aliasing follows by itself.
Each operation makes its choices with a `random.Random`.
"""

import contextlib
import copy
import io
from typing import NamedTuple

import numpy as np

import storage_core as sc
from storage_core._base.dtypes import NAMES, is_extended
from storage_core.testing.samples import conversion_targets

DEVICES = ("cpu", "opencl:0", "opencl:1", "cuda:0")
# Often enough to have storages that can be copied to each other, and the rest now and then.
DTYPES = ("float32",) * 8 + ("uint8", "bfloat16") * 3 + NAMES
LENGTHS = (0, 1, 2, 7, 16, 16, 33, 64, 64, 250, 5000)
MOST_HELD = 24

OPERATIONS = []


def operation(method):
    OPERATIONS.append(method.__name__)
    return method


class Held(NamedTuple):
    """A Storage or an exported array, its model, and a token for its allocation."""

    real: object
    model: np.ndarray
    allocation: object


def numbers(random, count, dtype):
    first, step = random.randrange(100), random.randrange(1, 7)
    return ((first + step * np.arange(count)) % 101).astype(dtype)


def is_specified(values, dtype):
    """Say whether the contract fixes every bit of a conversion."""
    with np.errstate(all="ignore"):
        wide, result = values.astype("complex128"), values.astype(dtype)
        if result.dtype.kind in "iu" and values.dtype.kind not in "iub":
            limits = np.iinfo(dtype)
            return bool(((limits.min <= wide.real) & (wide.real < limits.max)).all())
        return not (np.isnan(wide).any() or np.isnan(result.astype("complex128")).any())


class World:
    def __init__(self, devices=DEVICES):
        self.devices = devices
        self.storages, self.exports = [], []
        self.streams = {device: [sc.stream(device), sc.stream(device)] for device in self.devices}
        self.current = {}
        self.performed = 0

    def perform(self, name, random):
        getattr(self, name if self.storages else "allocate")(random)
        self.performed += 1
        for held in (self.storages, self.exports):
            if len(held) > MOST_HELD:
                self._verify(held.pop(random.randrange(len(held))))

    def close(self):
        try:
            for held in self.storages + self.exports:
                self._verify(held)
        finally:
            for stream in self.current.values():
                stream.__exit__()
            self.storages, self.exports, self.current = [], [], {}

    def _verify(self, held):
        assert (held.real.dtype, len(held.real)) == (held.model.dtype, len(held.model))
        assert held.real.tobytes() == held.model.tobytes(), held.real

    def _pick(self, random):
        return random.choice(self.storages)

    def _add(self, storage, model):
        self.storages.append(Held(storage, model, object()))

    @staticmethod
    def _window(random, held, length=None):
        size = len(held.model)
        length = size - random.randint(0, size) // 2 if length is None else length
        offset = random.randint(0, size - length)
        window = held.real.slice(offset, length)
        return Held(window, held.model[offset : offset + length], held.allocation)

    @operation
    def allocate(self, random):
        count, dtype, device = map(random.choice, (LENGTHS, DTYPES, self.devices))
        pinned_for = random.choice(self.devices) if device == "cpu" else None
        value = random.randrange(3)
        if value:
            storage = sc.full(count, value, dtype, device, pinned_for=pinned_for)
        else:
            storage = sc.zeros(count, dtype, device, pinned_for=pinned_for)
        self._add(storage, np.full(count, value).astype(dtype) if value else np.zeros(count, dtype))

    @operation
    def upload(self, random):
        data = numbers(random, random.choice(LENGTHS), random.choice(DTYPES))
        device, pinned = random.choice(self.devices), random.random() < 0.3
        self._add(sc.asstorage(data.copy(), device=device, pinned=pinned), data)

    @operation
    def load_lazily(self, random):
        data = numbers(random, random.choice(LENGTHS), random.choice(("uint8", "float32")))
        np.save(file := io.BytesIO(), data)
        self._add(sc.load(file, random.choice(self.devices), lazy=True)["tensor"].storage, data)

    @operation
    def slice(self, random):
        self.storages.append(self._window(random, self._pick(random)))

    @operation
    def view(self, random):
        storage, model, allocation = self._pick(random)
        # Most bytes are no bool.
        dtype = np.dtype(random.choice(DTYPES))
        start = storage.offset * storage.dtype.itemsize
        if (
            "bool" in (dtype, model.dtype)
            or start % dtype.itemsize
            or model.nbytes % dtype.itemsize
        ):
            self.storages.append(Held(copy.copy(storage), model, allocation))
        else:
            self.storages.append(Held(storage.view(dtype), model.view(dtype), allocation))

    @operation
    def fill(self, random):
        storage, model, _ = self._window(random, self._pick(random))
        value = random.randrange(100)
        storage.fill(value)
        model[:] = np.array(value).astype(model.dtype)

    @operation
    def copy(self, random):
        target = self._pick(random)
        source = random.choice([h for h in self.storages if h.model.dtype == target.model.dtype])
        length = min(len(target.model), len(source.model))
        length -= random.randint(0, length) // 2
        target, source = (self._window(random, held, length) for held in (target, source))
        real, model = source.real, source.model
        if random.random() < 0.2:
            real, model = sc.astensor(real)[::-1], model[::-1]
        target.real.copy_from(real, non_blocking=random.random() < 0.5)
        target.model[:] = model.copy()

    @operation
    def copy_from_an_array(self, random):
        storage, model, _ = self._pick(random)
        model[:] = data = numbers(random, len(model), model.dtype)
        storage.copy_from(data, non_blocking=random.random() < 0.5)
        data[:] = 0

    @operation
    def clone(self, random):
        storage, model, _ = self._pick(random)
        step = random.choice((1, 1, -1, 2, -3))
        clone = storage.clone() if step == 1 else sc.astensor(storage)[::step].clone().storage
        self._add(clone, model[::step].copy())

    @operation
    def move(self, random):
        storage, model, _ = self._pick(random)
        device, non_blocking = random.choice(self.devices), random.random() < 0.5
        self._add(storage.to(device, non_blocking=non_blocking, copy=True), model.copy())

    @operation
    def convert(self, random):
        storage, model, _ = self._pick(random)
        dtype = random.choice(conversion_targets(model.dtype.name))
        device = random.choice((None, None, *self.devices))
        converted = storage.to(device, dtype, non_blocking=random.random() < 0.5)
        if is_specified(model, dtype):
            with np.errstate(all="ignore"):
                self._add(converted, model.astype(dtype))

    @operation
    def pin(self, random):
        storage, model, _ = self._pick(random)
        pinned = storage.pin(random.choice(self.devices))
        if pinned is not storage:
            self._add(pinned, model.copy())

    @operation
    def switch_stream(self, random):
        device = random.choice(self.devices)
        streams = self.streams[device]
        if device in self.current:
            self.current.pop(device).__exit__()
        choice = random.randrange(8)
        if choice == 7:
            streams[random.randrange(2)] = sc.stream(device)
        if choice > 1:
            self.current[device] = streams[choice % 2].__enter__()

    @operation
    def export(self, random):
        storage, model, allocation = self._pick(random)
        if storage.is_cpu:
            by_dlpack = random.random() < 0.5 and not is_extended(storage.dtype)
            array = np.from_dlpack(storage) if by_dlpack else storage.numpy()
            self.exports.append(Held(array, model, allocation))
        elif storage.device.kind == "cuda" and len(model):
            imported = sc.from_dlpack(Producer(storage)).storage
            self.storages.append(Held(imported, model, allocation))

    @operation
    def use_an_export(self, random):
        if self.exports:
            self._verify(held := self.exports.pop(random.randrange(len(self.exports))))
            if held.real.flags.writeable:
                held.real[:] = held.model[:] = numbers(random, len(held.model), held.model.dtype)
            if random.random() < 0.5:
                self.exports.append(held)

    @operation
    def write_under_a_guard(self, random):
        storage, model, _ = self._window(random, self._pick(random))
        data = numbers(random, len(model), model.dtype)
        if storage.is_cpu:
            with storage.writing() as array:
                assert array.tobytes() == model.tobytes()
                array[:] = data
        else:
            with storage.native(write=True):
                storage.copy_from(data)
        model[:] = data

    @operation
    def spill(self, random):
        with contextlib.suppress(sc.BorrowError):  # It is exported.
            sc.spill([self._pick(random).real for _ in range(2)])

    @operation
    def prefetch(self, random):
        sc.prefetch(self._pick(random).real)

    @operation
    def drop(self, random):
        del self.storages[random.randrange(len(self.storages))]

    @operation
    def read(self, random):
        held = self._pick(random)
        self._verify(held)
        holders = [h for h in self.storages + self.exports if h.allocation is held.allocation]
        assert held.real.ref_count == len(holders), held.real

    @operation
    def tidy(self, random):
        device = random.choice(self.devices)
        stats = sc.memory_stats(device)
        assert 0 <= stats.allocated_bytes <= stats.peak_bytes
        assert 0 <= stats.cached_bytes == stats.reserved_bytes - stats.allocated_bytes
        # Waiting too often would hide the faults of ordering.
        if random.random() < 0.15:
            random.choice((sc.synchronize, sc.empty_cache, sc.reset_peak))(device)


class Producer:
    """Shows a storage through DLPack alone, as another library's array would be."""

    def __init__(self, storage):
        self.__dlpack__ = storage.__dlpack__
        self.__dlpack_device__ = storage.__dlpack_device__

"""The release's names and signatures, and what Python lets a program do with its classes."""

import inspect
import pkgutil
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import storage_core as sc
from storage_core import backend
from tests.compatibility.unpickling import SAMPLES
from tests.support import public_api

RELEASED = (SAMPLES / "public_api.txt").read_text().splitlines()
CLASSES = {path: value for path, value in public_api.exported().items() if inspect.isclass(value)}
MAKERS = {
    "Storage": lambda: sc.zeros(4),
    "Tensor": lambda: sc.Tensor(sc.zeros(4), (2, 2)),
    "Stream": lambda: sc.stream("cpu"),
    "Trace": sc.trace,
    "MemoryStats": lambda: sc.memory_stats("cpu"),
    "BackendStatus": lambda: sc.BackendStatus(True, None, "storage-core"),
    "NativeView": lambda: sc.NativeView(None, 0, 0, None),
    "DeviceInfo": lambda: backend.DeviceInfo("card"),
    "StorageError": lambda: sc.StorageError("message"),
}


def test_a_call_written_for_the_release_binds_the_same_way():
    assert public_api.broken(RELEASED) == []


def test_a_released_protocol_is_exactly_as_it_was():
    protocols = [
        path for path, cls in CLASSES.items() if public_api.is_protocol(cls) and path in RELEASED
    ]
    prefixes = tuple(f"{path}." for path in protocols)
    assert len(protocols) == 15
    assert {line for line in public_api.describe() if line.startswith(prefixes)} == {
        line for line in RELEASED if line.startswith(prefixes)
    }
    assert backend.API_VERSION == 1


def test_what_had_a_docstring_has_one():
    paths = (SAMPLES / "documented.txt").read_text().splitlines()

    def is_documented(value):
        # Python gives the operators of a compiled class a stock sentence.
        return value.__doc__ and not isinstance(value, types.WrapperDescriptorType)

    assert [path for path in paths if not is_documented(pkgutil.resolve_name(path))] == []


def test_every_class_can_be_subclassed():
    for cls in CLASSES.values():
        assert cls in types.new_class("Mine", (cls,)).__mro__


def test_a_subclass_of_tensor_keeps_its_attributes_and_overrides():
    class Parameter(sc.Tensor):
        def __init__(self, storage, name):
            super().__init__(storage, (2, 2), requires_grad=True)
            self.name = name

        def tobytes(self):
            return self.name.encode() + super().tobytes()

    weight = Parameter(sc.zeros(4), "w")
    assert weight.tobytes() == b"w" + bytes(16)
    assert weight.T.clone().requires_grad
    assert sc.asstorage(weight).tolist() == [0] * 4


def test_subclasses_of_device_and_stream_are_accepted():
    class MyDevice(sc.Device):
        pass

    class MyStream(sc.Stream):
        pass

    with MyStream(MyDevice("cpu")) as stream:
        assert type(stream) is MyStream
        assert sc.zeros(1, device=MyDevice("cpu")).device == stream.device == MyDevice("cpu")


@pytest.mark.parametrize("name", ["Storage", "Tensor", "Stream", "Trace"])
@pytest.mark.parametrize("autospec", [None, True])
def test_every_method_can_be_patched_and_restored(name, autospec):
    cls, instance = getattr(sc, name), MAKERS[name]()
    assert type(instance) is cls
    methods = {key: value for key, value in public_api.members(cls).items() if callable(value)}
    for key, original in methods.items():
        with mock.patch.object(cls, key, autospec=autospec) as patched:
            found = getattr(instance, key)
            assert getattr(found, "__func__", found) is patched, key
        assert getattr(cls, key) is original


def test_a_patch_reaches_views_and_copies():
    storage = sc.zeros(4)
    tensor = sc.Tensor(storage, (2, 2))
    with mock.patch.object(sc.Storage, "tobytes", return_value="storage"):
        made = [storage[1:], storage.clone(), storage.to(dtype="int8"), tensor.storage]
        assert {each.tobytes() for each in made} == {"storage"}
    with mock.patch.object(sc.Tensor, "tobytes", return_value="tensor"):
        made = [tensor[0], tensor.T, tensor.reshape(4), tensor.clone(), sc.astensor([1])]
        assert {each.tobytes() for each in made} == {"tensor"}


@pytest.mark.parametrize(
    ("scope", "writes"),
    [
        (lambda storage: storage.reading(), False),
        (lambda storage: storage.writing(), True),
        (lambda storage: storage.native(write=False), False),
        (lambda storage: storage.native(write=True), True),
    ],
    ids=["reading", "writing", "native read", "native write"],
)
def test_a_guard_decorates_a_function_for_each_of_its_calls(scope, writes):
    storage = sc.zeros(4)

    def is_refused(other):
        def attempt():
            with other(timeout=0):
                pass

        with ThreadPoolExecutor(1) as pool:
            return isinstance(pool.submit(attempt).exception(), sc.BorrowError)

    @scope(storage)
    def refusals(*others):
        return [is_refused(other) for other in others]

    assert refusals.__name__ == "refusals"
    for _ in range(2):
        assert refusals(storage.reading, storage.writing) == [writes, True]
        assert not is_refused(storage.writing)


def test_a_property_can_be_patched():
    with mock.patch.object(sc.Device, "kind", new_callable=mock.PropertyMock, return_value="npu"):
        assert sc.Device("cpu").kind == "npu"


@pytest.mark.parametrize("name", MAKERS)
def test_an_instance_can_be_weakly_referred_to(name):
    instance = MAKERS[name]()
    reference = weakref.ref(instance)
    assert reference() is instance
    del instance
    assert reference() is None

"""What Python lets a program do with the public classes."""

import inspect
import types
import weakref
from unittest import mock

import pytest

import storage_core as sc
from storage_core import backend
from tests.support import public_api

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


def test_every_public_function_and_class_has_a_docstring():
    named = public_api.exported().items()
    assert [path for path, value in named if callable(value) and not value.__doc__] == []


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

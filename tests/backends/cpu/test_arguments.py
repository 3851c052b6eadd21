"""The C functions take their arguments as the protocols' Python methods would."""

import inspect

import numpy as np
import pytest

from storage_core import backend as protocols
from tests.backends.cpu.blocks import as_array, holding, noise

# Every method, with its arguments in the protocol's order. "target" and "source" stand for blocks.
CALLS = {
    "StorageHandle.write": (3, memoryview(b"text"), None),
    "StorageHandle.copy_from": (1, "source", 2, 5, None),
    "Fill.fill": ("target", 2, 6, b"ab", None),
    "Convert.convert": ("target", 2, "float16", "source", 4, "float32", 3, None),
    "StridedCopy.copy_strided": ("target", 2, (8, 2), "source", 4, (1, 2), 2, (2, 3), None),
    "BatchCopy.copy_batch": ("target", np.array([9, 0]), "source", np.array([1, 2]), 3, None),
}


@pytest.fixture(params=CALLS)
def call(request, backend):
    """Give a method, its arguments by name, and a function that takes what it wrote."""
    protocol_name, name = request.param.split(".")
    protocol = getattr(protocols, protocol_name)
    blocks = {"target": holding(backend, np.zeros(64, "u1")), "source": holding(backend, noise(64))}
    owner = backend.capability(0, protocol) or blocks["target"]
    _, *names = inspect.signature(getattr(protocol, name)).parameters
    values = [blocks.get(v, v) if isinstance(v, str) else v for v in CALLS[request.param]]

    def take_result():
        result = bytes(blocks["target"])
        as_array(blocks["target"])[:] = 0
        return result

    return getattr(owner, name), dict(zip(names, values, strict=True)), take_result


def test_any_argument_may_be_passed_by_keyword(call):
    method, arguments, take_result = call
    method(*arguments.values())
    expected = take_result()
    assert any(expected)
    items = list(arguments.items())
    for count in range(len(items)):
        method(*(value for _, value in items[:count]), **dict(reversed(items[count:])))
        assert take_result() == expected


def test_numpy_integers_count_as_integers(call):
    method, arguments, take_result = call
    method(**arguments)
    expected = take_result()
    method(*(np.int64(value) if type(value) is int else value for value in arguments.values()))
    assert take_result() == expected


def test_a_wrong_call_is_a_type_error_and_writes_nothing(call):
    method, arguments, take_result = call
    values = list(arguments.values())
    for message, positional, keywords in [
        ("missing the argument 'stream'", values[:-1], {}),
        (f"takes {len(values)} arguments", [*values, None], {}),
        ("multiple values for argument 'stream'", values, {"stream": None}),
        ("unexpected keyword argument 'queue'", values[:-1], {"queue": None}),
    ]:
        with pytest.raises(TypeError, match=message):
            method(*positional, **keywords)
    for name in arguments.keys() - {"stream"}:
        with pytest.raises(TypeError):
            method(**arguments | {name: 1.5})
    assert not any(take_result())


def test_the_methods_that_return_something_take_keywords(backend):
    adoption = backend.capability(0, protocols.Adoption)
    array, copy = noise(8), bytearray(4)
    block = adoption.adopt(nbytes=8, buffer=memoryview(array))
    block.read(stream=None, target=memoryview(copy), offset=4)
    assert copy == array[4:].tobytes()
    assert adoption.locate(handle=block) == (None, array.ctypes.data)
    assert backend.capability(0, protocols.HostMemory).view(handle=block) == array.tobytes()

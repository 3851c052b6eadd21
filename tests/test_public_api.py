"""Pins the public names and signatures, which every later release must keep.

After adding a name, run `python -m tests.test_public_api > tests/public_api.txt`.
"""

import dataclasses
import inspect
from pathlib import Path

import storage_core
import storage_core.backend
import storage_core.testing

PINNED = Path(__file__).with_name("public_api.txt")
SPECIAL = {
    *("__array__", "__cuda_array_interface__", "__dlpack__", "__dlpack_device__"),
    *("__copy__", "__deepcopy__", "__enter__", "__getitem__", "__len__"),
}


def signature(function):
    """Give the parameters with their kinds and defaults. Annotations may be reworded."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe_class(name, cls):
    if issubclass(cls, Exception):
        yield f"{name}: {', '.join(sorted(base.__name__ for base in cls.__bases__))}"
        return
    is_protocol = getattr(cls, "_is_protocol", False)
    yield name if is_protocol else f"{name}{signature(cls)}"
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    declared = {*inspect.get_annotations(cls), *(field.name for field in fields)}
    for member in sorted({*dir(cls), *declared}):
        if member in SPECIAL or not member.startswith("_"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def describe():
    for module in (storage_core, storage_core.backend, storage_core.pickles):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from describe_class(path, value)
            else:
                yield f"{path}{signature(value) if callable(value) else ''}"
    yield from (f"storage_core.testing.{name}" for name in storage_core.testing.__all__)


def test_no_public_name_or_signature_has_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(describe())) == []


def test_every_public_name_is_pinned():
    assert sorted(set(describe()) - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    print(*describe(), sep="\n")

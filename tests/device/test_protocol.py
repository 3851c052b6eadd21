"""What a plugin must have to be accepted, and how it is told what it lacks."""

import pytest

import storage_core as sc
from storage_core import backend
from tests.testing import right


def without(cls, member, *bases):
    """Return a copy of a class that lacks one member."""
    kept = {k: v for k, v in vars(cls).items() if k not in (member, "__dict__", "__weakref__")}
    return type(cls.__name__, bases, kept)


def backend_with(**members):
    return type("Backend", (right.Backend,), members)


def refusal(kind):
    with pytest.raises(sc.DeviceUnavailableError, match=f"storage-core-{kind}") as caught:
        sc.zeros(4, device=kind)
    return str(caught.value)


def test_six_methods_make_a_backend(install_backend):
    storage = sc.full(3, 2, "int8", install_backend(without(right.Backend, "capability")))
    assert storage.to(dtype="float64").clone().tolist() == [2, 2, 2]
    assert sc.runtime(storage.device) is None


def test_a_backend_may_inherit_from_the_protocols(install_backend):
    class Inheriting(without(right.Backend, "capability", backend.Backend)):
        handle = without(right.Handle, None, backend.StorageHandle)

    assert sc.full(3, 2, device=install_backend(Inheriting)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("bases", [(), (backend.Backend,)], ids=["alone", "inheriting"])
@pytest.mark.parametrize("member", ["api_version", "devices", "allocate"])
def test_a_backend_that_lacks_a_member_is_refused(install_backend, member, bases):
    kind = install_backend(without(right.Backend, member, *bases))
    assert f"lacks {member}" in refusal(kind)
    assert not sc.backends()[kind].available


@pytest.mark.parametrize("bases", [(), (backend.StorageHandle,)], ids=["alone", "inheriting"])
@pytest.mark.parametrize("method", ["write", "read", "copy_from", "free"])
def test_a_handle_that_lacks_a_method_is_refused(install_backend, method, bases):
    class Handle(without(right.Handle, method, *bases)):
        nbytes = native = None

    kind = install_backend(backend_with(handle=Handle))
    for _ in range(2):
        assert f"lacks {method}" in refusal(kind)
    assert sc.memory_stats(kind).reserved_bytes == 0


@pytest.mark.parametrize("bases", [(), (backend.Fill,)], ids=["alone", "inheriting"])
def test_a_declared_capability_that_lacks_its_method_is_refused(install_backend, bases):
    kind = install_backend(backend_with(capabilities=without(right.Capabilities, "fill", *bases)))
    assert "lacks fill, which Fill requires" in refusal(kind)


@pytest.mark.parametrize("version", [0, 2, "1", None])
def test_another_api_version_is_refused(install_backend, version):
    kind = install_backend(backend_with(api_version=version))
    assert f"api_version {version!r}" in refusal(kind)


def test_a_later_api_version_is_named_before_what_it_lacks(install_backend):
    assert "api_version 2" in refusal(install_backend(type("Backend", (), {"api_version": 2})))


@pytest.mark.parametrize(
    ("devices", "reason"),
    [
        ([], "no device"),
        (["first"], "DeviceInfo"),
        (None, "NoneType"),
        ([backend.DeviceInfo("first", total_bytes="8 GiB")], "total_bytes"),
        ([backend.DeviceInfo("first", max_allocation=-1)], "max_allocation"),
    ],
)
def test_a_wrong_list_of_devices_is_refused(install_backend, devices, reason):
    assert reason in refusal(install_backend(backend_with(devices=lambda self: devices)))


def test_a_capability_is_never_inferred_from_the_name_of_a_method(install_backend):
    def undeclared(*arguments):
        raise AssertionError("called without being declared")

    names = dict.fromkeys(["fill", "convert", "copy_strided", "copy_peer", "view"], undeclared)
    handle = type("Handle", (right.Handle,), names)
    kind = install_backend(backend_with(handle=handle, capability=lambda *_: None, **names))
    tensor = sc.astensor(sc.full(4, 1, device=kind))[::2]
    assert tensor.to(dtype="int8").to(f"{kind}:1").tobytes() == b"\1\1"


@pytest.mark.parametrize(
    ("listed", "given"),
    [
        (None, ["int8", "float16"]),
        ({"float32", "int8", "float8_e8m0fnu"}, ["int8", "float8_e8m0fnu"]),
    ],
)
def test_convert_is_given_only_the_dtypes_that_it_knows(install_backend, listed, given):
    seen = []

    class Converter(without(right.Capabilities, "dtypes")):
        def cast(self, values, dtype):
            seen.append(dtype)
            return values.astype(dtype)

    if listed:
        Converter.dtypes = listed
    storage = sc.full(2, 4, device=install_backend(backend_with(capabilities=Converter)))
    for dtype in ("int8", "float16", "float8_e8m0fnu"):
        assert storage.to(dtype=dtype).to_numpy().astype("float32").tolist() == [4, 4]
    assert seen == given


def test_each_capability_is_asked_for_once(install_backend):
    asked = []
    kind = install_backend(backend_with(capability=lambda self, *question: asked.append(question)))
    for _ in range(2):
        sc.zeros(4, device=kind).to(f"{kind}:1", "int8")
        sc.runtime(kind)
    assert len(asked) == len(set(asked)) > 0

"""Loads the release's pickles and checks them. Importing this does not import storage_core."""

import dataclasses
import json
import pickle
import pkgutil
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")
# The methods that need no argument, so that a loaded one can be tried.
_TRIED = ("clone", "contiguous", "cpu", "to", "tobytes", "tolist", "view")


def records():
    """List each pickle as its group, its label and its bytes."""
    lines = map(json.loads, (SAMPLES / "pickles.jsonl").read_text().splitlines())
    return [(group, label, text.encode("latin-1")) for group, label, text in lines]


def load_and_check(chosen):
    loaded = []
    for group, label, data in chosen:
        try:
            loaded.append((group, label, pickle.loads(data)))
        except Exception as error:
            raise AssertionError(f"the pickle of {label} does not load") from error

    import storage_core as sc
    from tests.compatibility import originals

    instances = originals.instances()
    for group, label, value in loaded:
        if group == "name":
            assert value is pkgutil.resolve_name(label), label
        elif group == "instance":
            assert facts(value) == facts(instances[label]), label
        else:
            *_, owner, name = label.split(".")
            assert value.__name__ == name, label
            if owner in ("Storage", "Tensor") and name in _TRIED:
                receiver = instances["Storage window" if owner == "Storage" else "Tensor reversed"]
                assert facts(value(receiver)) == facts(getattr(receiver, name)()), label
    # Importing a module by its old name sets an attribute of the package.
    hidden = [name for name in sc.__all__ if isinstance(vars(sc).get(name), type(sc))]
    assert hidden == []


def facts(value):
    """Give what a user can see of an object, in a form that compares by value."""
    import storage_core as sc

    if isinstance(value, sc.Storage | sc.Tensor):
        is_tensor = isinstance(value, sc.Tensor)
        storage = value.storage if is_tensor else value
        geometry = (value.shape, value.requires_grad) if is_tensor else len(value)
        data = None if storage.is_meta else value.tobytes()
        return type(value), value.device, value.dtype, storage.readonly, geometry, data
    if isinstance(value, Exception):
        dtypes = [getattr(value, name, None) for name in ("expected", "got")]
        return type(value), value.args, repr(dtypes)
    if dataclasses.is_dataclass(value):
        return type(value), dataclasses.astuple(value)
    if isinstance(value, sc.Trace):
        return type(value)
    return facts(value()) if callable(value) else value

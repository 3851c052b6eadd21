"""Loads the release's pickles and checks them. Importing this does not import storage_core."""

import dataclasses
import json
import pickle
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")


def records():
    """List each pickle as its label and its bytes."""
    lines = map(json.loads, (SAMPLES / "pickles.jsonl").read_text().splitlines())
    return [(label, text.encode("latin-1")) for _, label, text in lines]


def load_and_check(chosen):
    loaded = []
    for label, data in chosen:
        try:
            loaded.append((label, pickle.loads(data)))
        except Exception as error:
            raise AssertionError(f"the pickle of {label} does not load") from error

    import storage_core as sc
    from tests.compatibility import originals

    instances = originals.instances()
    for label, value in loaded:
        assert facts(value) == facts(instances[label]), label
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

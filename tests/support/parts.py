"""Real parts that tests depend on. A missing one skips on a laptop and fails under CI."""

import importlib.util
import os

import pytest

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(reason):
    """A check that does without some parts on purpose names them in `LEFT_OUT`."""
    is_planned = any(name in reason for name in os.environ.get("LEFT_OUT", "").split())
    if os.environ.get("CI") and not is_planned:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(f"{name} is not installed: {error}")


def need_installed(*names):
    """For modules that are slow to import, and that only another process uses."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            missing(f"{name} is not installed")


def need_device(device):
    import storage_core as sc

    try:
        sc.memory_stats(device)
    except sc.DeviceUnavailableError as error:
        missing(str(error))
    return device


def need_kernels(device):
    """Return `device`, which must be able to build its kernels."""
    from storage_core import Device
    from storage_core._device.registry import open_device
    from storage_core.backend import Compiler

    compiler = open_device(Device(need_device(device))).capabilities[Compiler]
    if compiler is not None and (problem := compiler.problem()):
        missing(f"{device}: {problem}")
    return device


def need_checkpoint(model, name="model.safetensors"):
    """Return the path of a model's safetensors file, or of another, downloading it once."""
    hub = need_module("huggingface_hub")
    cached = hub.try_to_load_from_cache(model, name)
    if isinstance(cached, str):
        return cached
    try:
        return hub.hf_hub_download(model, name)
    except Exception as error:
        missing(f"{model} cannot be downloaded: {error}")


def need_model_folder(model):
    """Return a folder with a language model's weights, configuration and tokenizer."""
    need_checkpoint(model, "config.json")
    need_checkpoint(model, "tokenizer.json")
    return os.path.dirname(need_checkpoint(model))

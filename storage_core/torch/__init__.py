"""Load, offload and checkpoint torch models. Nothing else in the library imports torch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "storage_core.torch needs PyTorch. Install it with `pip install torch`.", name="torch"
    ) from error

from storage_core.torch._models import load_model
from storage_core.torch._states import load, save

__all__ = ["load", "load_model", "save"]

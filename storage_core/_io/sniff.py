"""Recognises what people end up with in place of a checkpoint, from its first bytes."""

from __future__ import annotations

import re

from storage_core.errors import FileFormatError

SAMPLE_BYTES = 512

_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_PICKLE = "which can run code when it is read. Convert it to safetensors first."
_SIGNS = {
    _TEXT + rb"version https://(git-lfs|hawser)": (
        "this is a Git LFS pointer, not the data. Fetch that with `git lfs pull`."
    ),
    _TEXT + rb"<(!doctype|!--|\?xml|html|head|body|meta|title|script|h1)": (
        "this is an HTML page or an XML reply, as a failed download leaves. "
        "Download the raw file again."
    ),
    rb"PK\x03\x04": f"this is a zip archive, such as a PyTorch pickle, {_PICKLE}",
    rb"\x80[\x02-\x05][^\0]": f"this is a PyTorch or Python pickle, {_PICKLE}",
    rb"GGUF": "this is a GGUF file, not safetensors.",
    rb"\x93NUMPY": "this is a NumPy file, not safetensors. Read it with numpy.load().",
    rb"\x89HDF": "this is an HDF5 file, not safetensors.",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd": "this is a compressed file. Unpack it first.",
}


def refuse_other_formats(sample: bytes) -> None:
    """Raise if a file starts like another kind. Any bytes can be a length, so ask only in doubt."""
    for sign, cause in _SIGNS.items():
        if re.match(sign, sample):
            raise FileFormatError(cause)

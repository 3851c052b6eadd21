"""Recognises what people end up with in place of a checkpoint, from its first bytes."""

from __future__ import annotations

import re

from storage_core.errors import FileFormatError

SAMPLE_BYTES = 512

_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_FORMATS = "We read safetensors, GGUF, torch and NumPy files."
_SIGNS = {
    _TEXT + rb"version https://(git-lfs|hawser)": (
        "this is a Git LFS pointer, not the data. Fetch that with `git lfs pull`."
    ),
    _TEXT + rb"<(!doctype|!--|\?xml|html|head|body|meta|title|script|h1)": (
        "this is an HTML page or an XML reply, as a failed download leaves. "
        "Download the raw file again."
    ),
    rb"\x89HDF": f"this is an HDF5 file, as Keras writes. {_FORMATS}",
    rb"lmgg|fmgg|tjgg|algg": "this is a GGML file, the format before GGUF. Convert it to GGUF.",
    rb"\x08[\x03-\x0f][\x12\x3a]": f"this looks like an ONNX model. {_FORMATS}",
    rb"(?s).{4}TFL3": f"this is a TensorFlow Lite model. {_FORMATS}",
    rb"(?s).{257}ustar": (
        "this is a tar archive, or a checkpoint from before torch 0.1.10. Unpack it first."
    ),
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh[1-9]1|\xfd7zXZ|7z\xbc\xaf": (
        "this is a compressed file. Unpack it first."
    ),
    rb"(?s)(?:[\x81-\x8f]|\xde..)(?:[\xa1-\xbf]|\xd9.)[\w/.-]+[\x80-\x8f\xc7-\xc9\xde]": (
        f"this looks like a msgpack file, as flax writes. {_FORMATS}"
    ),
    rb"(?s).+(PK\x03\x04.{26}[^/]*/data\.pkl|\x80[\x02-\x05]\x8a\nl\xfc\x9cF)": (
        "this is a torch archive with other bytes before it, as after a write to the open file "
        "before torch.save. Remove that prefix, or save it to a file of its own."
    ),
}


def refuse_other_formats(sample: bytes) -> None:
    """Raise if a file starts like another kind. Any bytes can be a length, so ask only in doubt."""
    for sign, cause in _SIGNS.items():
        if re.match(sign, sample):
            raise FileFormatError(cause)

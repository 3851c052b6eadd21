"""Reads and edits versioned DLPack capsules by the offsets in dlpack.h, without the library."""

import ctypes
from ctypes import c_int32, c_uint8, c_uint16, c_uint32, c_uint64

READ_ONLY, COPIED = 1, 2
FIELDS = {
    "major": (0, c_uint32),
    "minor": (4, c_uint32),
    "flags": (24, c_uint64),
    "data": (32, c_uint64),
    "device_type": (40, c_int32),
    "device_id": (44, c_int32),
    "ndim": (48, c_int32),
    "code": (52, c_uint8),
    "bits": (53, c_uint8),
    "lanes": (54, c_uint16),
    "shape": (56, c_uint64),
    "strides": (64, c_uint64),
    "byte_offset": (72, c_uint64),
}

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _field(capsule, name):
    offset, kind = FIELDS[name]
    return kind.from_address(_pointer(capsule, b"dltensor_versioned") + offset)


def read(capsule, *names):
    return tuple(_field(capsule, name).value for name in names)


class Producer:
    """Exports an array with some fields changed, and records what it was asked."""

    def __init__(self, array, device=(1, 0), **fields):
        self.array, self.device, self.fields = array, device, fields
        self.requests = []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        self.requests.append(options)
        capsule = self.array.__dlpack__(max_version=(1, 0))
        for name, value in self.fields.items():
            _field(capsule, name).value = value
        return capsule


class OldProducer(Producer):
    """Predates versioned capsules and their keywords."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

"""Puts the groups of tests together."""

from storage_core.testing.api.copies import CopyTests
from storage_core.testing.api.memory import MemoryTests
from storage_core.testing.api.native import NativeTests
from storage_core.testing.api.storage import StorageTests
from storage_core.testing.api.streams import TransferOrderTests
from storage_core.testing.api.tensors import TensorTests
from storage_core.testing.api.values import ValueTests
from storage_core.testing.protocol.exchange import ExchangeTests
from storage_core.testing.protocol.exports import ExportTests
from storage_core.testing.protocol.fast_paths import FastPathTests
from storage_core.testing.protocol.required import RequiredTests
from storage_core.testing.protocol.streams import StreamTests


# pytest runs the last base first, so the earliest failure is the one nearest to the backend.
class BackendTests(
    MemoryTests,
    ExportTests,
    TransferOrderTests,
    NativeTests,
    TensorTests,
    CopyTests,
    ValueTests,
    StorageTests,
    FastPathTests,
    ExchangeTests,
    StreamTests,
    RequiredTests,
):
    """Every test that a device must pass. Inherit from it and name the device.

        class TestMine(BackendTests):
            device = "mine:0"

    It checks the required methods on the backend's own handles, then each capability, then the
    public API on that device. The tests of a capability that the device lacks are skipped.
    """

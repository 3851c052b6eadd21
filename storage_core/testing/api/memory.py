"""The pool, the limit and the statistics of one device."""

from __future__ import annotations

import gc
from collections.abc import Iterator

import numpy as np
import pytest

import storage_core as sc
from storage_core.testing.probe import DeviceTests
from storage_core.testing.rules import require_holds
from storage_core.testing.samples import noise

BLOCK = 64 * 1024


class MemoryTests(DeviceTests):
    @pytest.fixture
    def baseline(self) -> Iterator[sc.MemoryStats]:
        """Give the statistics of the device at rest, which other tests' garbage cannot change."""
        collecting = gc.isenabled()
        gc.disable()
        sc.synchronize(self.device)
        sc.empty_cache(self.device)
        sc.reset_peak(self.device)
        yield sc.memory_stats(self.device)
        if collecting:
            gc.enable()

    def test_a_block_is_counted_until_its_last_view_is_dropped(
        self, baseline: sc.MemoryStats
    ) -> None:
        view = sc.empty(BLOCK, "uint8", self.device)[:1]
        live = sc.memory_stats(self.device)
        assert live.allocated_bytes - baseline.allocated_bytes >= BLOCK
        del view
        dropped = sc.memory_stats(self.device)
        assert dropped.allocated_bytes == baseline.allocated_bytes
        assert dropped.peak_bytes >= live.allocated_bytes
        assert dropped.reserved_bytes == dropped.allocated_bytes + dropped.cached_bytes
        assert dropped.cached_bytes >= BLOCK
        sc.empty_cache(self.device)
        assert sc.memory_stats(self.device).cached_bytes == 0

    def test_zeros_are_zero_on_a_reused_block(self, baseline: sc.MemoryStats) -> None:
        sc.full(BLOCK, 1, "uint8", self.device)
        sc.synchronize(self.device)
        before = sc.memory_stats(self.device)
        zeros = sc.zeros(BLOCK, "uint8", self.device)
        assert before.misses > baseline.misses
        assert sc.memory_stats(self.device).hits > before.hits
        require_holds(zeros, np.zeros(BLOCK, "uint8"), "zeros clears a reused block")

    def test_the_limit_empties_the_cache_before_it_refuses(self, baseline: sc.MemoryStats) -> None:
        sc.set_limit(self.device, baseline.reserved_bytes + 10 * BLOCK)
        try:
            sc.zeros(6 * BLOCK, "uint8", self.device)
            kept = sc.empty(8 * BLOCK, "uint8", self.device)
            with pytest.raises(sc.OutOfMemoryError):
                kept.clone()
        finally:
            sc.set_limit(self.device, None)

    def test_only_the_windows_bytes_cross_to_and_from_the_host(self) -> None:
        if sc.Device(self.device).kind == "cpu":
            pytest.skip("cpu is the host")
        before = sc.memory_stats(self.device)
        storage = self.upload(noise(1000, "float32"))
        storage[3:].clone()[:500].copy_from(storage[500:])
        storage[7:17].to_numpy()
        after = sc.memory_stats(self.device)
        assert after.uploaded_bytes - before.uploaded_bytes == 4000
        assert after.downloaded_bytes - before.downloaded_bytes == 40

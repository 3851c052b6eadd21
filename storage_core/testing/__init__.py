"""The conformance suite: what every device must do, as tests for pytest."""

import pytest

# Before the import below, so that a failed `assert` in the suite shows its values.
pytest.register_assert_rewrite("storage_core.testing.api", "storage_core.testing.protocol")

from storage_core.testing.suite import BackendTests  # noqa: E402

__all__ = ["BackendTests"]

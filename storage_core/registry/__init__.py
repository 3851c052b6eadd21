"""Finds backends through entry points, and opens each when its kind is first used."""

from storage_core.registry.drivers import CAPABILITIES, Driver
from storage_core.registry.kinds import (
    BackendStatus,
    backends,
    devices,
    drivers_of,
    is_available,
    open_driver,
)

__all__ = [
    "CAPABILITIES",
    "BackendStatus",
    "Driver",
    "backends",
    "devices",
    "drivers_of",
    "is_available",
    "open_driver",
]

"""Finds the devices. This is the only module that can be imported without dpctl."""

from __future__ import annotations

from typing import TYPE_CHECKING

from storage_core.backend import DeviceInfo, StorageHandle

if TYPE_CHECKING:
    import dpctl

    from storage_core_sycl.device import Device


class SyclBackend:
    """The SYCL devices that have unified shared memory (USM), in dpctl's order."""

    api_version = 1

    def __init__(self) -> None:
        self._found = _find_devices()
        from storage_core_sycl.device import Device

        self._open = Device
        self._opened: dict[int, Device] = {}

    def devices(self) -> list[DeviceInfo]:
        # One GPU can be listed once for Level Zero and once for OpenCL, so the name says which.
        return [
            DeviceInfo(f"{d.name} ({d.backend.name})", d.global_mem_size, d.max_mem_alloc_size)
            for d in self._found
        ]

    def allocate(self, index: int, nbytes: int) -> StorageHandle:
        return self._device(index).allocate(nbytes)

    def capability(self, index: int, protocol: type) -> object:
        return self._device(index).capabilities.get(protocol)

    def _device(self, index: int) -> Device:
        device = self._opened.get(index)
        return device or self._opened.setdefault(index, self._open(self._found, index))


def _find_devices() -> list[dpctl.SyclDevice]:
    try:
        import dpctl
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "dpctl":
            raise RuntimeError("dpctl is not installed; install the extra 'sycl'") from error
        raise RuntimeError(f"dpctl cannot load Intel's SYCL runtime ({error})") from error
    usable = [
        device
        for device in dpctl.get_devices()
        if device.has_aspect_usm_device_allocations and device.has_aspect_usm_host_allocations
    ]
    if not usable:
        raise RuntimeError(
            "no SYCL device with unified shared memory was found; install your GPU's driver or, "
            "for the processor, intel-opencl-rt, and name its libintelocl.so in OCL_ICD_FILENAMES"
        )
    return usable

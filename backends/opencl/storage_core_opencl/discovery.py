"""Finds the devices of every OpenCL platform, and numbers them with the GPUs first.

The devices of the PoCL that comes as a wheel are last, since it builds no kernels on a processor
newer than itself. It is known by its version: a trial build would take up to a second a device.
"""

import pyopencl as cl

_WHEEL_POCL_VERSION = "3.0-rc2"
_REMEDY = "install your GPU's OpenCL driver, or pyopencl[pocl] to run on the CPU"


def find_devices() -> list[cl.Device]:
    """Return at least one device, or raise a RuntimeError whose one line says why not."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise RuntimeError(f"no OpenCL platform was found: {_REMEDY}") from error

    devices: list[cl.Device] = []
    findings = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
            findings.append(f"{platform.name} lists none")
        except cl.Error as error:  # One broken driver must not hide the devices of the others.
            findings.append(f"{platform.name}: {error}")
    if not devices:
        raise RuntimeError(f"no OpenCL device was found ({'; '.join(findings)}): {_REMEDY}")
    return sorted(devices, key=_rank)


def _rank(device: cl.Device) -> tuple[bool, bool]:
    return not device.type & cl.device_type.GPU, device.driver_version == _WHEEL_POCL_VERSION

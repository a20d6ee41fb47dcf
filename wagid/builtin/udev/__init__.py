"""The udev backend: Akri's rules over sysfs, with hot-plug."""

from wagid.hookspecs import DeviceBackend, hookimpl


@hookimpl
def wagid_device_backends() -> list[DeviceBackend]:
    from wagid.builtin.udev.backend import Udev

    return [Udev()]

"""The contract between device discovery and a device backend."""


class DeviceBackend:
    """Finds devices."""

    name: str

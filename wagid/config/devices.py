"""Settings for the devices that wagid serves."""

from wagid.config.fields import Settings


class DeviceSettings(Settings):
    pass

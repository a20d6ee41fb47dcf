"""Settings of pod volumes."""

from wagid.config.fields import Settings


class VolumeSettings(Settings):
    pass

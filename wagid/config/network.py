"""Settings of pod networking."""

from wagid.config.fields import Settings


class NetworkSettings(Settings):
    pass

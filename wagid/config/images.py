"""Settings for pulling and keeping images."""

from wagid.config.fields import Settings


class ImageSettings(Settings):
    pass

"""Settings for hosting kubelet plugins."""

from wagid.config.fields import Settings


class PluginSettings(Settings):
    pass

"""Settings for joining a cluster and describing the Node."""

from wagid.config.fields import Settings


class ClusterSettings(Settings):
    pass

"""The daemon's settings. Keys in the file are the flags in camelCase; flag beats environment beats file."""

from wagid.config.api import ApiSettings
from wagid.config.cluster import ClusterSettings
from wagid.config.devices import DeviceSettings
from wagid.config.gateway import GatewaySettings
from wagid.config.images import ImageSettings
from wagid.config.network import NetworkSettings
from wagid.config.node import NodeSettings
from wagid.config.plugins import PluginSettings
from wagid.config.volumes import VolumeSettings


class Config(
    DeviceSettings,
    PluginSettings,
    VolumeSettings,
    NetworkSettings,
    ImageSettings,
    GatewaySettings,
    ApiSettings,
    ClusterSettings,
    NodeSettings,  # Last here, so validated first: other groups derive defaults from its fields.
):
    """All settings of `wagid run`."""

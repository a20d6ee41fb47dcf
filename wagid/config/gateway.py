"""Settings of the request path."""

from wagid.config.fields import Settings


class GatewaySettings(Settings):
    pass

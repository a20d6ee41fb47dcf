"""Settings of the node's HTTPS API and of logging."""

from wagid.config.fields import Settings


class ApiSettings(Settings):
    pass

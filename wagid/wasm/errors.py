from wagid.errors import WagidError


class BadModule(WagidError):
    """The module can never run here: it is corrupt, a component, or imports what wagid does not offer."""

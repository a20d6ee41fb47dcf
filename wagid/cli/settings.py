"""Flags for the commands that take only some of the node's settings."""

import argparse
from collections.abc import Collection

from wagid.config import loading

REGISTRY_SETTINGS = ("insecure_registries", "registry_ca", "docker_config")


def add_settings(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    """Add the flags that `wagid run` has for these settings."""
    everything = argparse.ArgumentParser(add_help=False)
    loading.add_flags(everything)
    for action in everything._actions:
        if action.dest in names:
            parser._add_action(action)

"""`wagid devices`: each device that a plugin offers on this node, its health and who holds it."""

import argparse

from wagid.cli import client, tables
from wagid.model import Json

HEADER = ("RESOURCE", "DEVICE", "KIND", "HEALTH", "CLAIM", "HELD BY")


def configure(parser: argparse.ArgumentParser) -> None:
    tables.add_output_flag(parser)
    client.add_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    listing = client.connect(arguments).get("/devices")
    if arguments.output == "json":
        tables.print_json(listing)
    else:
        tables.print_table(HEADER, [row(device) for device in listing["items"]], "No devices.")
    return 0


def row(device: Json) -> list[str]:
    names = [device[key] for key in ("resource", "id", "kind", "health")]
    return [*names, device["claim"] or "<none>", ",".join(device["holders"]) or "<none>"]

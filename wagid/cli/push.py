"""`wagid push`: publish a module to an OCI registry."""

import argparse
import asyncio
import logging
from pathlib import Path

from wagid.config import loading
from wagid.config.images import REGISTRY_SETTINGS
from wagid.images import push, reference


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", type=Path, metavar="MODULE", help="A .wasm or .wat file")
    parser.add_argument("reference", metavar="REFERENCE", help="Where to put it: HOST[:PORT]/NAME[:TAG]")
    parser.add_argument("--plain-http", action="store_true", help="Speak plain HTTP to this registry")
    parser.add_argument("--config", type=Path, metavar="FILE", help="A node's settings, for the flags below")
    loading.add_flags(parser, REGISTRY_SETTINGS)


def main(arguments: argparse.Namespace) -> int:
    logging.basicConfig(format="wagid: %(message)s")
    if arguments.plain_http:
        arguments.insecure_registries = [reference.parse(arguments.reference).registry]
    print(asyncio.run(push.push(arguments.module, arguments.reference, loading.load(arguments))))
    return 0

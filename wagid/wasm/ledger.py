"""Shared memory in which workers count guests' memory and CPU time, so that limits hold across them.

Row 0 is the node's, and each container may have one of the others. native/accounts.c keeps them.
"""

import os

ROWS = 16384


def create(workers: int) -> int:
    """The descriptor of a new ledger, to be given to each of the workers."""
    descriptor = os.memfd_create("wagid-ledger")
    os.ftruncate(descriptor, ROWS * (1 + workers) * 8)
    return descriptor

"""Keeps a file system full."""

import errno
import itertools
import shutil
import threading


class Filler:
    """Takes every free block and inode, also those freed later, until the block ends or `give_up`.

    A tmpfs needs no block for a directory or a link, so only a lack of inodes makes those fail as on a disk.
    """

    def __init__(self, directory):
        self._directory, self._over, self._names = directory, threading.Event(), itertools.count()
        self._thread = threading.Thread(target=self._keep_full, daemon=True)

    def __enter__(self):
        self._directory.mkdir()
        self._fill()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.give_up()

    def give_up(self):
        if not self._over.is_set():
            self._over.set()
            self._thread.join()
            shutil.rmtree(self._directory)

    def _keep_full(self):
        while not self._over.wait(0.02):
            self._fill()

    def _fill(self):
        with (self._directory / "blocks").open("ab", buffering=0) as file:
            _until_full(lambda: file.write(bytes(2**16)))
        _until_full(lambda: (self._directory / str(next(self._names))).touch())


def _until_full(take):
    try:
        while True:
            take()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise

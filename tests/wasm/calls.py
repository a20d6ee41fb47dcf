"""Seeded host calls for the scripted guest: mostly sensible, with a bad value now and then."""

import struct

from tests.wasm.scripted import ARENA, ARENA_SIZE, MEMORY

VECTORS, PATH, DATA, SUBSCRIPTIONS, OUT, COUNT = (ARENA + at for at in (0, 32, 48, 96, 256, 504))
BAD_POINTERS = [
    MEMORY,
    MEMORY - 1,
    MEMORY - 4,
    MEMORY + 8,
    OUT + 1,
    OUT + 2,
    OUT + 4,
    2**31,
    2**32 - 8,
    2**32 - 1,
]
READ, WRITE = 2, 64
HOUR = 3600 * 10**9


class Calls:
    def __init__(self, random, bad=0.01, opened=6):
        """`opened` is the descriptor that the script's first `path_open` gets."""
        self.fds = [0, 0, 1, 1, 2, 2, 4, opened, opened, opened + 1, opened + 2, 99, 2**32 - 1]
        self.random = random
        self.bad = bad

    def usually(self, good, bad):
        return self.random.choice(bad if self.random.random() < self.bad else good)

    def pointer(self, good):
        return self.usually([good], BAD_POINTERS)

    def fd(self):
        return self.random.choice(self.fds)

    def arena(self, path):
        arena = bytearray(b"\xaa" * ARENA_SIZE)
        for index in range(4):
            size = self.usually([0, 0, 1, 5, 40], [MEMORY, 2**32 - 1])
            struct.pack_into("<II", arena, 8 * index, self.usually([DATA], BAD_POINTERS[:4]), size)
        arena[32 : 32 + len(path)] = path
        arena[48:88] = self.random.randbytes(40)
        # One subscription decides when the call returns. With two, what is ready by then would be a race.
        kind = self.usually([0, 1, 1, 2, 2], [3, 255])
        subject = self.fd() if kind else self.usually([0, 1], [2, 3, 4])
        flags = self.usually([0], [2, 256])
        struct.pack_into("<QB7xI4xQQH", arena, 96, 11, kind, subject, self.random.choice([0, 1000]), 0, flags)
        struct.pack_into("<QB7xI4xQQH", arena, 144, 22, 0, 1, HOUR, 0, 0)
        return arena

    def next(self):
        """A function's name, its arguments and the memory it starts with."""
        choice, fd, out, count = self.random.choice, self.fd(), self.pointer(OUT), self.pointer(COUNT)
        path = choice([b"file", b"file", b"dir", b".", b"new", b"../control/log", b"\xff"])
        at = (self.usually([4], [0]) if choice([0, 1, 1]) else fd, 1, self.pointer(PATH), len(path))
        vectors = (fd, self.pointer(VECTORS), choice([0, 1, 2, 4]))
        rights = choice([READ, WRITE, READ | WRITE])
        calls = [
            *[("fd_read", *vectors, count), ("fd_write", *vectors, count)] * 4,
            *[("path_open", *at, choice([0, 0, 1, 2, 8]), rights, 0, choice([0, 1]), count)] * 4,
            *[("poll_oneoff", self.pointer(SUBSCRIPTIONS), out, choice([0, 1, 2, 2]), count)] * 3,
            *[("fd_renumber", fd, self.fd()), ("fd_fdstat_get", fd, out)] * 2,
            ("fd_close", fd),
            ("fd_pread", *vectors, 2, count),
            ("fd_pwrite", *vectors, 2, count),
            ("fd_seek", fd, choice([0, 3, 2**64 - 1]), self.usually([0, 1, 2], [3, 256]), out),
            ("fd_tell", fd, out),
            ("fd_filestat_get", fd, out),
            ("path_filestat_get", *at, out),
            ("fd_fdstat_set_flags", fd, self.usually([0, 1, 2, 4], [32, 2**16])),
            ("fd_fdstat_set_rights", fd, rights, 0),
            ("fd_filestat_set_size", fd, 4),
            ("fd_filestat_set_times", fd, 0, 0, 5),
            ("fd_prestat_get", fd, out),
            ("fd_prestat_dir_name", fd, out, choice([1, 16])),
            ("fd_advise", fd, 0, 1, 0),
            ("fd_allocate", fd, 0, 1),
            (choice(["fd_sync", "fd_datasync"]), fd),
            ("sock_shutdown", fd, 1),
            (choice(["args_sizes_get", "environ_sizes_get"]), out, count),
            (choice(["args_get", "environ_get"]), out, self.pointer(DATA)),
            ("clock_res_get", self.usually([0, 1, 2], [4]), out),
            ("clock_time_get", self.usually([0, 1, 2, 3], [4]), 0, out),
            ("random_get", out, choice([0, 8])),
            ("sched_yield",),
        ]
        name, *args = choice(calls)
        return name, args, self.arena(path)

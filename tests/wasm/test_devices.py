import asyncio
import os
import tty

import pytest

from tests.support.guests import GUESTS, go_guest
from wagid.wasm.runner import Outcome


@pytest.fixture
def pty():
    far, near = os.openpty()
    tty.setraw(near)
    yield far, near
    os.close(far), os.close(near)


@pytest.fixture
def zero():
    descriptor = os.open("/dev/zero", os.O_RDWR)
    yield descriptor
    os.close(descriptor)


async def test_a_line_is_exchanged_with_a_tty(host, pty):
    far, near = pty
    container = await host.container(devices=[(near, "/dev/ttyX", "rw")])
    words = [
        "ischar",
        "/dev/ttyX",
        "open",
        "/dev/ttyX",
        "rw",
        "poll",
        20,
        "write",
        "ping\n",
        "poll",
        -1,
        "read",
        99,
    ]
    run = host.start(container, *words)
    assert await asyncio.to_thread(os.read, far, 99) == b"ping\n"
    os.write(far, b"pong\n")
    assert (await run).stdout == b"ischar: 1\nopen: 0\npoll: 0\nwrite: 5\npoll: 1\nread: 5\npong\n"


async def test_go_can_use_a_tty_too(host, pty):
    far, near = pty
    container = await host.container(go_guest(GUESTS / "serial-go"), devices=[(near, "/dev/ttyX", "rw")])
    os.write(far, b"pong\n")
    result = await host.start(container, "/dev/ttyX")
    assert (result.stdout, result.stderr) == (b"pong\n", b"")
    assert os.read(far, 99) == b"ping\n"


async def test_a_fifo_carries_data(host, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    fifo = os.open(tmp_path / "fifo", os.O_RDWR)
    result = await host.run(
        *["open", "/f", "rwn", "read", 9, "write", "abc", "read", 9], devices=[(fifo, "/f", "rw")]
    )
    os.close(fifo)
    assert result.stdout == b"open: 0\nread: Resource temporarily unavailable\nwrite: 3\nread: 3\nabc"


@pytest.mark.parametrize("wait", [["read", 1], ["poll", -1], ["flood", 4, -1]])
async def test_waiting_on_a_device_ends_with_the_deadline(host, pty, wait):
    result = await host.run(
        "open", "/dev/ttyX", "rw", *wait, devices=[(pty[1], "/dev/ttyX", "rw")], timeout=1
    )
    assert (result.outcome, result.stdout) == (Outcome.TIMEOUT, b"open: 0\n")


async def test_permissions_hold(host, zero):
    words = "open /dev/zero rw open /dev/zero w open /dev/zero r write x read 2"
    result = await host.run(*words.split(), devices=[(zero, "/dev/zero", "rm")])
    denied = b"open: Permission denied\n"
    assert result.stdout == denied * 2 + b"open: 0\nwrite: Bad file descriptor\nread: 2\n\0\0"


@pytest.mark.parametrize("path", ["/dev/null", "/dev", "/dev/zero/../null", "/dev/zero/new", "/dev/zero0"])
async def test_nothing_else_can_be_opened(host, zero, path):
    result = await host.run("open", path, "r", "open", path, "wc", devices=[(zero, "/dev/zero", "rw")])
    assert result.stdout.count(b"open: ") == 2
    assert b"open: 0" not in result.stdout


async def test_a_device_inside_a_directory_hides_none_of_it(host, zero, tmp_path):
    (tmp_path / "file").write_text("text")
    directory = os.open(tmp_path, os.O_RDONLY)
    words = ["open", "/d/zero", "r", "read", 1, "open", "/d/file", "r", "read", 9]
    result = await host.run(*words, dirs=[(directory, "/d", True)], devices=[(zero, "/d/zero", "r")])
    os.close(directory)
    assert result.stdout == b"open: 0\nread: 1\n\0open: 0\nread: 4\ntext"

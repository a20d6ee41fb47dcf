"""Which devices may be handed out. Whoever writes a Configuration must not thereby own the host."""

import fnmatch
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from wagid.contracts.devices import Device
from wagid.devices import names
from wagid.errors import WagidError

MAX_DEVICES = 1024  # For one Configuration. Each is a gRPC server, or part of a ResourceSlice.
MAX_TEXT_BYTES = 65536  # A device's id and properties together.

# Character devices that reach the host's memory, storage, firmware, console or power. First, minors by major.
_NUMBERS: dict[int, range | tuple[int, ...]] = {
    1: (1, 2, 4, 11),  # mem, kmem, port, kmsg
    4: range(64),  # Virtual consoles. Serial ports follow them.
    5: (0, 1, 3),  # tty, console, ttyprintk
}
_SUBSYSTEMS = re.compile(
    r"bsg|cpuid|dax|ipmi|mei|mmc_rpmb|msr|mtd|nd|nvme.*|raw|scsi_.*|tpm.*|ubi|vc|watchdog"
)
_NAMES = re.compile(
    r"k?mem|port|kmsg|nvram|snapshot|watchdog\d*|uinput|uhid|userfaultfd|autofs|zfs|hvc0|tpm.*|nvme.*"
    r"|device-mapper|(loop-|btrfs-|ublk-)?control"
)
_KERNEL_TREES = (Path("/dev"), Path("/proc"), Path("/sys"))


def screen(devices: Sequence[Device], allowed: Sequence[str]) -> tuple[list[Device], list[str]]:
    """Those that pass, and why each other does not. It blocks, to see what each host path is."""
    passed: dict[str, Device] = {}
    problems = []
    if len(devices) > MAX_DEVICES:
        problems.append(f"{len(devices)} devices were found; only the first {MAX_DEVICES} are offered")
    for device in devices[:MAX_DEVICES]:
        try:
            if passed.get(device.id, device) != device:
                raise WagidError("another device has this id")
            _check(device, allowed)
            passed[device.id] = device
        except WagidError as error:
            problems.append(f"the device {device.id[:200]!r} is not offered: {error}")
    return list(passed.values()), problems


def _check(device: Device, allowed: Sequence[str]) -> None:
    texts = names.texts(device.properties)
    if not device.id:
        raise WagidError("it has no id")
    try:
        size = len("".join([device.id, *texts, *texts.values()]).encode())
    except UnicodeEncodeError:
        raise WagidError("its id or properties are not valid text") from None
    if size > MAX_TEXT_BYTES:
        raise WagidError(f"its id and properties exceed {MAX_TEXT_BYTES} bytes")
    if bad := [key for key, value in texts.items() if not names.is_variable(key, value)]:
        raise WagidError(f"the property {bad[0][:100]!r} cannot be an environment variable")
    for node in device.nodes:
        if not node.permissions or set(node.permissions) - set("rwm"):
            raise WagidError(f"the permissions of {node.host_path} are not letters of `rwm`")
        _check_path(node.host_path, node.guest_path, allowed, mounted=False)
    for mount in device.mounts:
        _check_path(mount.host_path, mount.guest_path, allowed, mounted=True)


def _check_path(host: Path, guest: str, allowed: Sequence[str], *, mounted: bool) -> None:
    if not host.is_absolute() or not guest.startswith("/") or "\0" in f"{host}{guest}":
        raise WagidError(f"{str(host)!r} and {guest!r} must both be absolute paths")
    try:
        real = host.resolve(strict=True)
        danger = _danger(real, mounted)
    except (OSError, RuntimeError) as error:  # Before Python 3.13, a symlink loop is a RuntimeError.
        raise WagidError(f"{host}: {getattr(error, 'strerror', error)}") from None
    if danger and not any(_is_listed(real, pattern) for pattern in allowed):
        raise WagidError(f"{real} {danger}; list it in allowDevices on this node to hand it out")


def _is_listed(real: Path, pattern: str) -> bool:
    """A pattern without wildcards may be a link, such as one in /dev/disk/by-id."""
    return fnmatch.fnmatchcase(str(real), pattern) or os.path.realpath(pattern) == str(real)


def _danger(path: Path, mounted: bool) -> str:
    status = path.stat()
    if stat.S_ISBLK(status.st_mode):
        return "is a block device"
    if stat.S_ISCHR(status.st_mode):
        major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
        entry = Path(f"/sys/dev/char/{major}:{minor}")
        subsystem, known_as = (entry / "subsystem").resolve().name, entry.resolve().name
        risky = _SUBSYSTEMS.fullmatch(subsystem) or _NAMES.fullmatch(known_as) or _NAMES.fullmatch(path.name)
        return "gives control of the host" if risky or minor in _NUMBERS.get(major, ()) else ""
    if stat.S_ISFIFO(status.st_mode):
        return ""
    if not mounted:
        return "is not a device node"
    if path == Path("/") or path in _KERNEL_TREES or Path("/proc") in path.parents:
        return "gives control of the host"
    below = path.rglob("*") if Path("/dev") in path.parents and path.is_dir() else ()
    return "holds a device that needs an opt-in" if any(_danger(each, True) for each in below) else ""

"""Lays out the files that both packages install."""

import gzip
import hashlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import manual

from wagid import __version__
from wagid.cli.main import build_parser

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
LOCK = ROOT / "requirements" / "runtime.lock"
HOME = "usr/lib/wagid"
LIBRARIES = f"{HOME}/package"
DOCS = "usr/share/doc/wagid"

SUMMARY = "Kubernetes node for WebAssembly"
DESCRIPTION = """\
wagid makes a Linux host a Kubernetes node whose pods are WAGI and WASI
modules. It needs no container runtime. Until it joins a cluster, it runs the
static pods in /etc/wagid/manifests."""

_LEFTOVERS = shutil.ignore_patterns("__pycache__", "*.so", "*~", ".*")


@dataclass(frozen=True)
class Payload:
    root: Path
    python: str  # Such as 3.11: the libraries' native code works with that one only.
    version: str
    revision: str
    maintainer: str
    timestamp: int

    def copy_to(self, directory: Path) -> Path:
        link_tree(self.root, directory)
        return directory

    def configuration(self) -> list[str]:
        return [f"/{path.relative_to(self.root)}" for path in files(self.root / "etc")]


def run(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    words, environ = list(map(str, command)), {**os.environ, **(env or {})}
    return subprocess.run(words, cwd=cwd, env=environ, check=True, stdout=subprocess.PIPE, text=True).stdout


def files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Write a file, compressed if its name says so."""
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
    path.chmod(mode)


def link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=os.link, dirs_exist_ok=True)


def build(work: Path, cache: Path, interpreter: str, revision: str, maintainer: str) -> Payload:
    os.umask(0o022)
    python = run(interpreter, "-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])").strip()
    timestamp = int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())
    root = work / "payload"
    _install_wagid(work / "source", root / LIBRARIES, interpreter)
    link_tree(_dependencies(cache, interpreter, python), root / LIBRARIES)

    launcher = (HERE / "scripts/launcher.py").read_text().replace("@PYTHON@", f"/usr/bin/python{python}")
    write(root / "usr/bin/wagid", launcher, 0o755)
    for script in HERE.glob("scripts/*.sh"):
        write(root / HOME / script.stem, script.read_text(), 0o755)
    for unit in ROOT.glob("systemd/*.service"):
        write(root / "usr/lib/systemd/system" / unit.name, unit.read_text())
    write(root / "usr/lib/sysusers.d/wagid.conf", (ROOT / "systemd/wagid.sysusers").read_text())

    parser = build_parser()
    write(root / "usr/share/man/man1/wagid.1.gz", manual.man_page(parser, __version__, timestamp))
    write(root / "usr/share/bash-completion/completions/wagid", manual.bash_completion(parser))

    for source, target in (
        ("etc", "etc/wagid"),
        ("docs", f"{DOCS}/docs"),
        ("examples", f"{DOCS}/examples"),
        ("hooks", f"{DOCS}/hooks"),
    ):
        shutil.copytree(ROOT / source, root / target, ignore=_LEFTOVERS)
        _normalise(root / target)
    for name in ("manifests", "hooks", "devices"):
        (root / "etc/wagid" / name).mkdir(exist_ok=True)
    write(root / DOCS / "README.md", (ROOT / "README.md").read_text())
    write(root / DOCS / "copyright", _copyright(root / LIBRARIES, time.gmtime(timestamp).tm_year))
    return Payload(root, python, __version__, revision, maintainer, timestamp)


def _install_wagid(source: Path, target: Path, interpreter: str) -> None:
    shutil.copytree(ROOT / "wagid", source / "wagid", ignore=_LEFTOVERS)  # The build litters its directory.
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    # The extension keeps to the stable ABI, so any Python can build it, given the headers of the one that
    # will run it. The builder's own link flags may name its home.
    where = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = Path(run(interpreter, "-I", "-c", where).strip())
    (headers / "Python.h").stat()  # Or the compiler would fall back to the builder's.
    flags = {
        "CFLAGS": f"-I{shlex.quote(str(headers))} -fstack-protector-strong -D_FORTIFY_SOURCE=2 -DNDEBUG -g0",
        "LDSHARED": f"{os.environ.get('CC', 'gcc')} -shared -s -Wl,-z,relro,-z,now",
    }
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    run(sys.executable, "-c", script, cwd=source, env=flags)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(target)
    shutil.rmtree(target / "wagid/wasm/native", ignore_errors=True)
    _finish(target, interpreter)


def _dependencies(cache: Path, interpreter: str, python: str) -> Path:
    """The lock file's libraries for this Python and machine, installed once."""
    recipe = LOCK.read_bytes() + Path(__file__).read_bytes() + repr(platform.libc_ver()).encode()
    stem = f"libraries-{python}-{os.uname().machine}"
    done = cache / f"{stem}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not done.exists():
        for stale in cache.glob(f"{stem}-*"):
            shutil.rmtree(stale)
        partial = cache / f"{stem}-partial"
        pip = [sys.executable, "-m", "pip", "--python", interpreter, "install", "--quiet", "--no-compile"]
        options = ["--no-deps", "--require-hashes", "--root-user-action=ignore", "--target", partial]
        run(*pip, *options, "--requirement", LOCK)
        shutil.rmtree(partial / "bin", ignore_errors=True)
        _finish(partial, interpreter)
        partial.rename(done)
    return done


def _finish(libraries: Path, interpreter: str) -> None:
    # Checked by hash, since package managers round the times of files.
    options = ["-qf", "-j0", "--invalidation-mode=checked-hash", "-s", libraries, "-p", f"/{LIBRARIES}"]
    run(interpreter, "-I", "-m", "compileall", *options, libraries)
    _normalise(libraries)


def _normalise(directory: Path) -> None:
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def licences(libraries: Path) -> dict[str, str]:
    """The licence that each bundled library declares, by its name and version."""
    found = {}
    for library in importlib.metadata.distributions(path=[str(libraries)]):
        about = library.metadata
        classifiers = [text for text in about.get_all("Classifier") or () if text.startswith("License ::")]
        stated = about.get_all("License-Expression") or [text.rpartition(":: ")[2] for text in classifiers]
        stated = stated or [text.partition("\n")[0] for text in about.get_all("License") or ["see its files"]]
        if library.name != "wagid":
            found[f"{library.name} {library.version}"] = ", ".join(stated)
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def _copyright(libraries: Path, year: int) -> str:
    listing = "".join(f"  {name}: {licence}\n" for name, licence in licences(libraries).items())
    return (
        f"Copyright {year} the wagid authors. Licensed under the Apache License, Version 2.0.\n"
        "On Debian its text is in /usr/share/common-licenses/Apache-2.0.\n\n"
        "The package holds these libraries, unchanged. Their licence texts, and wagid's,\n"
        f"are in /{LIBRARIES}/*.dist-info.\n\n{listing}"
    )

import contextlib
import gzip
import io
import os
import tarfile
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.registry import tar
from wagid.images import unpack
from wagid.images.errors import PullError

LINK, HARD, DIRECTORY = tarfile.SYMTYPE, tarfile.LNKTYPE, (tarfile.DIRTYPE, "")


def stack(directory, *layers, limit=2**20):
    unpacker = unpack.Unpacker(directory / "root", limit, threading.Event())
    for layer in layers:
        (directory / "blob").write_bytes(layer if isinstance(layer, bytes) else tar(layer))
        assert unpacker.add_archive(directory / "blob")
    root = directory / "root"
    return {
        str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if os.path.isfile(path)
    }


def test_whiteouts_hide_lower_layers_only(tmp_path):
    lower = {"a": b"1", "d/old": b"1", "d/sub/old": b"1", "e/x": b"1", "f": b"1"}
    upper = {".wh.a": b"", "d/sub/new": b"2", "d/.wh..wh..opq": b"", "e": b"2", "f/x": b"2", ".wh...": b""}
    assert stack(tmp_path, lower, upper) == {"d/sub/new": b"2", "e": b"2", "f/x": b"2"}


def test_a_whiteout_after_its_directory_is_made_anew_still_hides_the_old_files(tmp_path):
    assert stack(tmp_path, {"d/old": b"1"}, {"d/new": b"2", ".wh.d": b""}) == {"d/new": b"2"}


def test_a_layer_title_with_a_nul_is_an_error(tmp_path):
    (tmp_path / "blob").touch()
    with pytest.raises(PullError, match="not a file name"):
        unpack.Unpacker(tmp_path / "root", 1, threading.Event()).add_file(tmp_path / "blob", "a\0")


def test_links_work_and_special_files_are_dropped(tmp_path):
    layer = {"./": DIRECTORY, "/etc/a": b"1", "bin/a": (LINK, "/etc/a"), "b": (HARD, "etc/a")}
    layer |= {"null": (tarfile.CHRTYPE, ""), "pipe": (tarfile.FIFOTYPE, "")}
    assert stack(tmp_path, layer, {"b": b"2"}) == {"etc/a": b"1", "bin/a": b"1", "b": b"2"}
    assert sorted(os.listdir(tmp_path / "root")) == ["b", "bin", "etc"]


def test_links_cannot_lead_out(tmp_path):
    (tmp_path / "outside").mkdir()
    layer = {"up": (LINK, "../outside"), "up/a": b"1", "abs": (LINK, f"{tmp_path}/outside"), "abs/b": b"2"}
    assert stack(tmp_path, layer)["outside/a"] == b"1"
    assert os.listdir(tmp_path / "outside") == []


def giant_header():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a" * 3_000_000))
    return gzip.compress(buffer.getvalue())


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"../a": b""}, "points outside"),
        ({"a": (HARD, "../blob")}, "hard link"),
        ({"a": (LINK, "a"), "a/b": b""}, "loops"),
        ({"a/" * 200 + "b": b""}, "directories deep"),
        ({str(number): b"" for number in range(301)}, "more than 300 files"),
        (gzip.compress(tar({"zeros": bytes(2**21)})), "more than 1Mi"),
        ({"a": bytes(2**19), "b": (HARD, "a"), "c": (HARD, "a")}, "unpacks to more"),
        (giant_header(), "header is longer"),
        (tar({"a": bytes(5000)})[:2000], "not a sound tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(tmp_path, monkeypatch, layer, cause):
    monkeypatch.setattr(unpack, "MAX_FILES", 300)
    with pytest.raises(PullError, match=cause):
        stack(tmp_path, layer)


paths = st.lists(
    st.sampled_from(["a", "b", "..", ".", "", "keep", ".wh.keep", ".wh..wh..opq"]), max_size=4
).map("/".join)
contents = st.just(b"x") | st.just(DIRECTORY) | st.tuples(st.sampled_from([LINK, HARD]), paths)


@given(st.lists(st.dictionaries(paths.filter(bool), contents, min_size=1, max_size=5), max_size=3))
def test_no_archive_touches_anything_outside(layers):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name, "1/2/3/4")
        directory.mkdir(parents=True)
        (directory / "keep").write_text("mine")
        with contextlib.suppress(PullError):
            stack(directory, *layers)
        assert (directory / "keep").read_text() == "mine" and (directory / "keep").stat().st_nlink == 1
        assert set(os.listdir(directory)) <= {"root", "blob", "keep"} and os.listdir(directory.parent) == [
            "4"
        ]

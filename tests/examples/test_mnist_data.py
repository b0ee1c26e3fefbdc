"""The examples' MNIST reader and downloader. Downloads come from a server on loopback."""

import argparse
import gzip
import hashlib
import http.server
import re
import struct
import threading

import mnist_data
import numpy as np
import pytest
from mnist_data import DataError

TRAIN_IMAGES, TRAIN_LABELS, TEST_IMAGES, TEST_LABELS = mnist_data.MD5
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)
LABELS = np.array([3, 0, 9, 1, 7], np.uint8)


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.tobytes()


FILES = {
    TRAIN_IMAGES: idx(IMAGES[:3]),
    TRAIN_LABELS: idx(LABELS[:3]),
    TEST_IMAGES: idx(IMAGES[3:]),
    TEST_LABELS: idx(LABELS[3:]),
}


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def assert_is_the_sample(data):
    for split, rows in ((data.train, slice(3)), (data.test, slice(3, None))):
        np.testing.assert_allclose(split["image"], IMAGES[rows, ..., None] / 255, rtol=1e-6)
        np.testing.assert_array_equal(split["label"], LABELS[rows])


def run(*argv):
    parser = argparse.ArgumentParser()
    mnist_data.add_arguments(parser)
    return mnist_data.from_arguments(parser.parse_args(map(str, argv)))


def test_the_default_is_the_bundled_subset():
    data = run()
    assert "subset" in data.description
    for split in (data.train, data.test):
        image, label = split["image"], split["label"]
        assert (image.shape, image.dtype) == ((10_000, 28, 28, 1), np.float32)
        assert (label.shape, label.dtype) == ((10_000,), np.int32)
        assert (image.min(), image.max()) == (0, 1)
    assert data.train["label"][:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]


@pytest.mark.parametrize("name", [TEST_IMAGES, TEST_LABELS])
def test_the_bundled_test_set_has_the_published_sums(name):
    content = gzip.decompress((mnist_data.BUNDLED / f"{name}.gz").read_bytes())
    assert hashlib.md5(content).hexdigest() == mnist_data.MD5[name]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "layout", ["{dash}", "{dash}.gz", "{dot}", "{dot}.gz", "{dash}/{dash}", "{dash}/{dot}"]
)
def test_every_layout_loads_whatever_the_suffix_claims(tmp_path, layout, pack):
    for name, content in FILES.items():
        path = layout.format(dash=name, dot=name.replace("-idx", ".idx"))
        write(tmp_path, {path: pack(content)})
    data = run("--data", tmp_path)
    assert_is_the_sample(data)
    assert data.description == f"3 training and 2 test images from {tmp_path}"


BAD_FILES = {
    "empty": (TRAIN_IMAGES, b"", "is truncated"),
    "short header": (TRAIN_IMAGES, FILES[TRAIN_IMAGES][:10], "is truncated"),
    "short": (TEST_IMAGES, FILES[TEST_IMAGES][:-1], "is truncated"),
    "short gzip": (TEST_IMAGES, gzip.compress(FILES[TEST_IMAGES])[:-20], "is truncated"),
    "bad checksum": (TEST_LABELS, gzip.compress(FILES[TEST_LABELS])[:-8] + bytes(8), "damaged"),
    "long": (TEST_LABELS, FILES[TEST_LABELS] + b"\0", "is too long"),
    "web page": (TRAIN_LABELS, b"<html>\nNot found", "is not an IDX file"),
    "swapped": (TRAIN_IMAGES, FILES[TRAIN_LABELS], "holds labels, not images"),
    "no rows": (TRAIN_LABELS, idx(LABELS[:0]), "holds no labels"),
    "wrong size": (TRAIN_IMAGES, idx(IMAGES[:3, :14]), "14x28 pixels"),
    "wrong label": (TRAIN_LABELS, idx(LABELS[:3] + 1), "holds the label 10"),
    "mismatch": (TRAIN_IMAGES, idx(IMAGES), f"holds 5 images but .*{TRAIN_LABELS} holds 3 labels"),
}


@pytest.mark.parametrize(("name", "content", "fault"), BAD_FILES.values(), ids=list(BAD_FILES))
def test_a_bad_file_is_named_in_one_line(tmp_path, name, content, fault):
    write(tmp_path, FILES | {name: content})
    with pytest.raises(SystemExit, match=f"^error: {re.escape(str(tmp_path / name))} .*{fault}.*$"):
        run("--data", tmp_path)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(DataError, match="nowhere is not a folder"):
        mnist_data.load(tmp_path / "nowhere")
    write(tmp_path, FILES)
    (tmp_path / TEST_LABELS).unlink()
    with pytest.raises(DataError, match=f"has no {TEST_LABELS}"):
        mnist_data.load(tmp_path)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/").removesuffix(".gz")
        self.server.requests.append(name)
        match self.server.files[name]:
            case "missing":
                self.send_error(404)
            case "silent":
                self.server.closing.wait()
            case "cut off":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n\x1f\x8b")
            case content:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + content)

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(monkeypatch):
    """A mirror of the sample files, whose sums stand in for MNIST's."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    sums = {name: hashlib.md5(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setattr(mnist_data, "MD5", sums)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        server.files = {name: gzip.compress(content) for name, content in FILES.items()}
        server.requests, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_download_goes_to_the_data_folder_or_the_cache(tmp_path, mirror, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for flags, folder in (([], "jaxopt_suite/mnist"), (["--data", tmp_path / "a/b"], "a/b")):
        assert_is_the_sample(run("--download", "--mirror", mirror.url, *flags))
        assert {path.name for path in (tmp_path / folder).iterdir()} == {f"{n}.gz" for n in FILES}


def test_download_skips_good_files_and_replaces_damaged_ones(tmp_path, mirror):
    write(tmp_path, FILES | {TEST_IMAGES: FILES[TEST_IMAGES][:100]})
    for _ in range(2):
        mnist_data.download(tmp_path, mirror.url)
    assert mirror.requests == [TEST_IMAGES]
    assert_is_the_sample(mnist_data.load(tmp_path))


def test_download_leaves_another_data_set_alone(tmp_path, mirror):
    write(tmp_path, {f"{TEST_LABELS}.gz": idx(LABELS)})
    with pytest.raises(DataError, match=f"{TEST_LABELS}.gz differs from MNIST's"):
        mnist_data.download(tmp_path, mirror.url)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [idx(LABELS)]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("missing", "404"),
        ("silent", "timed out"),
        ("cut off", "IncompleteRead"),
        pytest.param(gzip.compress(idx(IMAGES))[:99], "truncated", id="truncated"),
        pytest.param(gzip.compress(idx(IMAGES)), "MD5 sum", id="other data"),
    ],
)
def test_a_failed_download_is_named_and_leaves_nothing(tmp_path, mirror, reply, fault):
    mirror.files[TRAIN_IMAGES] = reply
    with pytest.raises(DataError, match=f"{TRAIN_IMAGES}.gz.*{fault}"):
        mnist_data.download(tmp_path, mirror.url, timeout=0.1 if reply == "silent" else 30)
    assert not list(tmp_path.iterdir())


def test_bad_download_options(tmp_path, mirror):
    with pytest.raises(SystemExit, match="no effect without --download"):
        run("--mirror", mirror.url)
    with pytest.raises(SystemExit, match="cannot download not-a-url"):
        run("--download", "--data", tmp_path, "--mirror", "not-a-url")
    write(tmp_path, {"file": b""})
    with pytest.raises(SystemExit, match=f"cannot write .*{TRAIN_IMAGES}"):
        run("--download", "--data", tmp_path / "file", "--mirror", mirror.url)

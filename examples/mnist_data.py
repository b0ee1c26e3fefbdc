"""MNIST for the examples: the bundled subset, IDX files of your own, or a checked download."""

import argparse
import gzip
import hashlib
import http.client
import math
import os
import struct
import sys
import tempfile
import urllib.error
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

BUNDLED = Path(__file__).resolve().parent / "data" / "mnist"
MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist"
MD5 = {  # of each file once unzipped
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
_MAGIC = {"images": b"\0\0\x08\x03", "labels": b"\0\0\x08\x01"}  # unsigned bytes, then the rank


class DataError(Exception):
    """A file that is missing, damaged or not what its name says. The message names it."""


class Mnist(NamedTuple):
    """Each split has "image", float32 [n, 28, 28, 1] in [0, 1], and "label", int32 [n]."""

    train: dict[str, np.ndarray]
    test: dict[str, np.ndarray]
    description: str


def load(directory: Path | None = None) -> Mnist:
    """The four IDX files in `directory`, gzipped or not; by default the bundled subset."""
    folder = BUNDLED if directory is None else Path(directory)
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder; expected the one that holds the four IDX files")
    train, test = _split(folder, "train"), _split(folder, "t10k")
    sizes = f"{len(train['label']):,} training and {len(test['label']):,} test images"
    if folder.resolve() == BUNDLED:
        return Mnist(train, test, f"A subset of MNIST: {sizes} (--download trains on all 60,000)")
    return Mnist(train, test, f"{sizes} from {folder}")


def cache() -> Path:
    """Where `--download` keeps all of MNIST."""
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "jaxopt_suite", "mnist")


def download(directory: Path, mirror: str = MIRROR, *, timeout: float = 30.0) -> None:
    """Fetch the files that `directory` lacks or holds damaged, and check their MD5 sums.

    A file appears only once it is whole and checked. `timeout` is how many seconds the mirror
    may stay silent.
    """
    directory = Path(directory)
    for name in [name for name in MD5 if not _have(directory, name)]:
        url = f"{mirror.rstrip('/')}/{name}.gz"
        print(f"Downloading {url}", file=sys.stderr)
        content = _fetch(url, timeout)
        if (found := _md5(_unzip(content, url))) != MD5[name]:
            raise DataError(f"{url} has the MD5 sum {found} once unzipped, not {MD5[name]}")
        _write(directory / f"{name}.gz", content)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--data`, `--download` and `--mirror`, which `from_arguments` reads."""
    group = parser.add_argument_group("data", "By default, the bundled subset of MNIST.")
    group.add_argument(
        "--data", type=Path, metavar="DIR", help="a folder of MNIST or Fashion-MNIST IDX files"
    )
    group.add_argument(
        "--download", action="store_true", help="fetch all of MNIST, into --data or a cache folder"
    )
    group.add_argument("--mirror", metavar="URL", help=f"where to download from ({MIRROR})")


def from_arguments(args: argparse.Namespace) -> Mnist:
    """The data that the command line asks for. Bad data ends the program with one line."""
    if args.mirror and not args.download:
        sys.exit("error: --mirror has no effect without --download")
    directory = args.data and args.data.expanduser()
    try:
        if args.download:
            directory = directory or cache()
            download(directory, args.mirror or MIRROR)
        return load(directory)
    except DataError as error:
        sys.exit(f"error: {error}")


def _split(directory: Path, split: str) -> dict[str, np.ndarray]:
    paths, arrays = [], []
    for name in (f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"):
        if (path := _find(directory, name)) is None:
            raise DataError(f"{directory} has no {name}, gzipped or not")
        paths.append(path)
        arrays.append(_parse(_read(path), path))
    images, labels = arrays
    if len(images) != len(labels):
        raise DataError(
            f"{paths[0]} holds {len(images):,} images but {paths[1]} holds {len(labels):,} labels"
        )
    return {"image": images[..., None] / np.float32(255), "label": labels.astype(np.int32)}


def _find(directory: Path, name: str) -> Path | None:
    """The file under either spelling, perhaps in a folder of its name, as Kaggle packs it."""
    spellings = (name, name.replace("-idx", ".idx"))
    paths = (
        directory / folder / (spelling + suffix)
        for folder in ("", *spellings)
        for spelling in spellings
        for suffix in (".gz", "")  # what `download` writes comes first
    )
    return next(filter(os.path.isfile, paths), None)


def _read(path: Path) -> bytes:
    try:
        return _unzip(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def _unzip(content: bytes, source: Path | str) -> bytes:
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return gzip.decompress(content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{source} is truncated or damaged: {error}") from error


def _parse(content: bytes, path: Path) -> np.ndarray:
    """The array in an IDX file, if it is the kind that the file's name promises."""
    kind, other = ("images", "labels") if "images" in path.name else ("labels", "images")
    if content.startswith(_MAGIC[other]):
        raise DataError(f"{path} holds {other}, not {kind}")
    if not _MAGIC[kind].startswith(content[:4]):
        raise DataError(f"{path} is not an IDX file of {kind}: it starts with {content[:16]!r}")
    rank = _MAGIC[kind][-1]
    header = 4 + 4 * rank
    if len(content) < header:
        raise DataError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    if len(content) != (size := header + math.prod(shape)):
        fault = "truncated" if len(content) < size else "too long"
        raise DataError(f"{path} is {fault}: {len(content):,} bytes where {size:,} are expected")
    if shape[0] == 0:
        raise DataError(f"{path} holds no {kind}")
    if kind == "images" and shape[1:] != (28, 28):
        raise DataError(f"{path} holds images of {shape[1]}x{shape[2]} pixels, not 28x28")
    array = np.frombuffer(content, np.uint8, offset=header).reshape(shape)
    if kind == "labels" and array.max() > 9:
        raise DataError(f"{path} holds the label {array.max()}; labels run from 0 to 9")
    return array


def _have(directory: Path, name: str) -> bool:
    """Whether the file is there and sound. Sound but different data is never overwritten."""
    if (path := _find(directory, name)) is None:
        return False
    try:
        _parse(content := _read(path), path)
    except DataError:
        return False
    if _md5(content) != MD5[name]:
        raise DataError(f"{path} differs from MNIST's; remove it, or download to another folder")
    return True


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _fetch(url: str, timeout: float) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response:
            return response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise DataError(f"cannot download {url}: {error}; try another --mirror") from error


def _write(path: Path, content: bytes) -> None:
    """Write `path` in one move, so that an interruption never leaves half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            partial.write_bytes(content)
            partial.replace(path)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from error

"""Reading a text file as editors on any system save it."""

import re
import sys
import unicodedata
from pathlib import Path

import chardet

# Among the one-byte code pages a guess is often wrong, so only the commonest is a candidate.
_CANDIDATES = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp932", "iso-2022-jp", "gb18030", "cp949"),
]
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # Not white space, nor a terminal's codes.


def read(path: Path, encoding: str | None = None) -> str:
    """The text, with Unix line ends, composed accents and no byte-order marks."""
    data = path.read_bytes()
    codec = (
        encoding
        or chardet.detect(data, include_encodings=_CANDIDATES, max_bytes=len(data) + 1)["encoding"]
        or "utf-8"
    )
    advice = "If it is plain text, name its encoding with --encoding."
    try:
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"{codec!r} is not a text encoding; try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(codec, "replace").count("\n") + 1
        found = f"line {line} has the byte {data[error.start]:#04x}"
        raise ValueError(f"{path} is not {codec} text: {found}. {advice}") from None
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ValueError(
            f"{path} looks binary: line {line} has the control character {ord(control[0]):#04x}. "
            "If it is plain text, remove that, or if it is UTF-16 or UTF-32, pass --encoding."
        )
    text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
    if word and not encoding and not codec.lower().startswith("utf"):
        note = f"{path} is not UTF-8, so it is read as {codec}, with {word[0]!r}"
        print(f"{note}. If that is wrong, pass --encoding.", file=sys.stderr)
    return unicodedata.normalize("NFC", text)

"""Reading a text file as editors on any system save it."""

import codecs
import re
import sys
import unicodedata
from pathlib import Path

_MARKS = {  # UTF-32's marks come first, since one of them starts with one of UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # Not white space, nor a terminal's codes.
_ISO_2022 = re.compile(r"\x1b\$[@AB()*+]")  # Shifts ASCII bytes to an East Asian script.


def read(path: Path, encoding: str | None = None) -> str:
    """The text, with Unix line ends, composed accents and no byte-order marks."""
    data = path.read_bytes()
    codec = encoding or _encoding_of(data)
    advice = "If it is plain text, name its encoding with --encoding."
    try:
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"{codec!r} is not a text encoding; try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(codec, "replace").count("\n") + 1
        found = f"line {line} has the byte {data[error.start]:#04x}"
        raise ValueError(f"{path} is not {codec} text: {found}. {advice}") from None
    if _ISO_2022.search(text) and not encoding:
        raise ValueError(f"{path} looks like ISO-2022 text; try --encoding iso-2022-jp")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ValueError(
            f"{path} looks binary: line {line} has the control character {ord(control[0]):#04x}. "
            "If it is plain text, remove that, or if it is UTF-16 or UTF-32, pass --encoding."
        )
    text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if codec == "cp1252" and not encoding:
        word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
        note = f"{path} is not UTF-8, so it is read as Windows-1252, with {word and word[0]!r}"
        print(f"{note}. If that is wrong, pass --encoding.", file=sys.stderr)
    return unicodedata.normalize("NFC", text)


def _encoding_of(data: bytes) -> str:
    for mark, codec in _MARKS.items():
        if data.startswith(mark):
            return codec
    for codec, high_bytes in {"utf-16-le": data[1::2], "utf-16-be": data[::2]}.items():
        if high_bytes.count(0) > len(high_bytes) / 2:
            return codec
    # Western text in one byte a letter has a few high bytes, of which none form UTF-8.
    valid = data.decode("utf-8", "ignore")
    return "cp1252" if valid.isascii() and 0.75 * len(data) < len(valid) < len(data) else "utf-8"

"""Text files, however people save them: decoded so that encoding gives back the same bytes."""

import codecs
import re
from dataclasses import dataclass

LINE = re.compile(r"[^\n]*\n|[^\n]+")  # with its end; `splitlines` also splits at form feeds
CODE_PAGE = "Windows-1252"
BINARY = "it holds NUL bytes, so it is binary (or UTF-16 without a byte order mark)"

# Python's cp1252 refuses five bytes. As Windows does, this reads them as control characters.
_CODE_PAGE_TABLE = "".join(bytes([n]).decode("cp1252", "ignore") or chr(n) for n in range(256))
_BOMS = (
    (codecs.BOM_UTF8, "UTF-8"),
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),  # before UTF-16's, with which it starts
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
)


@dataclass(frozen=True)
class Document:
    text: str  # without the BOM, and with line ends as they are in the file
    newline: str = "\n"  # the commonest line end
    encoding: str = "UTF-8"
    bom: bytes = b""

    def encode(self, text: str) -> bytes:
        """`text` as this file would hold it. Raises `ValueError` if the encoding cannot."""
        try:
            if self.encoding == CODE_PAGE:
                table = codecs.charmap_build(_CODE_PAGE_TABLE)
                return codecs.charmap_encode(text, "strict", table)[0]
            return self.bom + text.encode(self.encoding)
        except UnicodeEncodeError as error:
            character = text[error.start]
            raise ValueError(
                f"its encoding, {self.encoding}, cannot hold {character!r} (U+{ord(character):04X})"
            ) from error


def marked_encoding(head: bytes) -> tuple[bytes, str]:
    """A file's BOM and the encoding that it stands for; with none, UTF-8."""
    return next((each for each in _BOMS if head.startswith(each[0])), (b"", "UTF-8"))


def decode_code_page(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _CODE_PAGE_TABLE)[0]


def damaged(encoding: str) -> str:
    return f"it starts with a byte order mark for {encoding}, but is not valid {encoding}"


def dominant_newline(text: str) -> str:
    crlf = text.count("\r\n")
    if lf := text.count("\n"):
        return "\r\n" if crlf > lf - crlf else "\n"
    return "\r" if "\r" in text else "\n"  # beside any LF, a lone CR is just a character


def decode(data: bytes) -> Document:
    """Raises `ValueError` for binary data. No bytes give the document of a new file."""
    bom, encoding = marked_encoding(data)
    try:
        text = data[len(bom) :].decode(encoding)
    except UnicodeDecodeError as error:
        if bom:
            raise ValueError(damaged(encoding)) from error
        text, encoding = decode_code_page(data), CODE_PAGE
    if "\0" in text:
        raise ValueError(BINARY)
    return Document(text, dominant_newline(text), encoding, bom)


def decode_start(data: bytes, limit: int) -> str:
    """The text of up to `limit` bytes, without any character that the limit cuts in two."""
    if len(data) > limit:
        _, encoding = marked_encoding(data)
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        decoder.decode(data[:limit])
        data = data[: limit - len(decoder.getstate()[0])]
    return decode(data).text

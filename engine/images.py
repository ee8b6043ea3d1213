"""Images from users: their bytes, checked by the header, and their pixels. Nothing here opens a file or a URL."""

import binascii
import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from .errors import RequestError

if TYPE_CHECKING:
    import PIL.Image
    from PIL.ImageFile import ImageFile

MAX_IMAGES = 512  # of one request
MAX_IMAGE_BYTES = 40 << 20
MAX_IMAGE_PIXELS = 70_000_000  # as decoded. A camera's JPEG may have four times as many, and is read at half size
_LONGEST_SIDE = 65_535  # the tables for resizing grow with it, whatever the area

_LARGE_PIXELS = 4 << 20
_SLICE = 1 << 18  # of base64: its decoder holds the interpreter's lock
_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "_9j_", "UklGR", "R0lGOD")  # of the four formats
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_OTHER_FORMATS = {  # by a mark near the file's start
    "AVIF": (b"ftypavi",),
    "HEIC": (b"ftyphe", b"ftypmif1", b"ftypmsf1"),
    "PDF": (b"%PDF",),
    "SVG": (b"<svg", b"<?xml"),
    "TIFF": (b"II*\0", b"MM\0*"),
}
_ORIENTATION_TAG = 0x112
_TURNS = {  # by EXIF's orientation. From 5 on, width and height change places
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

_large_decode = threading.Lock()  # a pixel takes up to 16 bytes on its way, so large images take turns
_warning_filters = threading.Lock()  # they are the whole process's


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)
    size: tuple[int, int]  # (width, height) after EXIF rotation
    where: str  # in the request, for errors

    def decode(self) -> "PIL.Image.Image":
        """In RGB, and of exactly `size`."""
        import PIL.Image

        is_large = self.size[0] * self.size[1] > _LARGE_PIXELS
        with _large_decode if is_large else nullcontext(), _explained(self.where):
            picture = _open(self.data, self.where)
            turn = _TURNS.get(_orientation(picture))
            picture = _in_rgb(picture)
            return picture.transpose(PIL.Image.Transpose[turn]) if turn else picture


def image_of(part: dict[str, Any], where: str) -> Image:
    """Reads only the header."""
    data = bytes_of(part, where)
    with _explained(where):
        picture = _open(data, where)
    width, height = picture.size
    return Image(data, (height, width) if _orientation(picture) >= 5 else (width, height), where)


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def base64_part(text: str) -> dict[str, Any]:
    """For the APIs that send bare base64."""
    is_known = text.startswith((*_BASE64_STARTS, "data:"))
    return {"type": "image_url", "image_url": text if is_known else f"data:;base64,{text}"}


def bytes_of(part: dict[str, Any], where: str) -> bytes:
    """Of {"type": "image", "data": bytes}, or of OpenAI's part with a data URL."""
    data, url = part.get("data"), part.get("image_url")
    url = url.get("url") if isinstance(url, dict) else url
    if part.get("type") == "image" and isinstance(data, bytes | bytearray | memoryview):
        _check_length(len(data), where)
        return bytes(data)
    if part.get("type") != "image_url" or not isinstance(url, str):
        raise RequestError(
            f'{where} is malformed: write {{"type": "image_url", "image_url": {{"url": "data:image/png;base64,..."}}}}'
        )
    start = 0
    if not url.startswith(_BASE64_STARTS):
        header = url[:256].partition(",")[0]
        if not header.lstrip().lower().startswith("data:"):
            raise RequestError(
                f"{where} names a URL or a file, which is never opened: send the image's bytes, in base64"
            )
        if not header.rstrip().lower().endswith("base64"):
            raise RequestError(f"{where} is a data URL with no base64: write data:image/png;base64, and then the bytes")
        start = len(header) + 1
    try:
        return _from_base64(url, start, where)
    except ValueError:
        raise RequestError(f"{where} is not valid base64: send the image's bytes, and not a path or a URL") from None


def _from_base64(text: str, start: int, where: str) -> bytes:
    """Takes line breaks, missing padding, percent signs and the URL-safe alphabet."""
    data, rest = io.BytesIO(), b""
    while start < len(text):
        end = start + _SLICE
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        letters = rest + unquote(text[start:end]).encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
        start, whole = end, len(letters) // 4 * 4
        data.write(binascii.a2b_base64(letters[:whole], strict_mode=True))
        rest = letters[whole:]
        _check_length(data.tell(), where)
    data.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    return data.getvalue()


def _check_length(length: int, where: str) -> None:
    if length > MAX_IMAGE_BYTES:
        raise RequestError(f"{where} is larger than {MAX_IMAGE_BYTES >> 20} MiB: scale it down, or save it as JPEG")


@contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, struct.error):
        raise RequestError(f"{where} is a damaged or incomplete image: save it again, and send all of it") from None


class _RationedFile(io.BytesIO):
    """Pillow walks a file's chunks in Python and keeps them, so millions of empty ones would cost seconds."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._reads_left = 10_000 + len(data) // 64

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise ValueError("too many chunks")
        return super().read(size)


@cache
def _decoders() -> "dict[bytes, type[ImageFile]]":
    """By signature. `PIL.Image.open` would try others too, and has a limit on pixels that the whole process shares."""
    from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    class Jpeg(JpegImagePlugin.JpegImageFile):  # an MPO file begins with one
        def getexif(self) -> Image.Exif:
            return Image.Exif()  # see `_orientation`

    return {
        b"\x89PNG": PngImagePlugin.PngImageFile,
        b"\xff\xd8\xff": Jpeg,
        b"RIFF": WebPImagePlugin.WebPImageFile,
        b"GIF8": GifImagePlugin.GifImageFile,
    }


def _open(data: bytes, where: str) -> "PIL.Image.Image":
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    decoder = next((kind for signature, kind in _decoders().items() if data.startswith(signature)), None)
    if decoder is None:
        name = next((name for name, marks in _OTHER_FORMATS.items() if any(mark in data[:16] for mark in marks)), None)
        what = f"is {name}, which is not supported" if name else "is not a known kind of image" if data else "is empty"
        raise RequestError(f"{where} {what}: convert it to PNG, JPEG, WebP or GIF")
    too_large = RequestError(f"{where} has over {MAX_IMAGE_PIXELS // 10**6} megapixels: scale it down")
    file = _RationedFile(data)
    try:
        with _warning_filters, warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", DecompressionBombWarning)  # GIF's decoder fills a frame as it opens
            picture = decoder(file)
    except (DecompressionBombError, DecompressionBombWarning):
        raise too_large from None
    if picture.width * picture.height > MAX_IMAGE_PIXELS and _has_one_scan(picture, data, file.tell()):
        picture.draft(None, (picture.width // 2 or 1, picture.height // 2 or 1))
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise too_large
    if max(picture.size) > _LONGEST_SIDE:
        raise RequestError(f"{where} has a side of over {_LONGEST_SIDE} pixels: scale it down, or crop it")
    return picture


def _has_one_scan(picture: "PIL.Image.Image", data: bytes, header_end: int) -> bool:
    """Any other JPEG keeps all its coefficients in memory, at whatever size it is read."""
    scan_start = header_end - 8 - 2 * len(picture.getbands())  # if the first scan's header names every channel
    return picture.format == "JPEG" and not picture.info.get("progressive") and data.startswith(b"\xff\xda", scan_start)


def _orientation(picture: "PIL.Image.Image") -> int:
    """Pillow's own reader copies every tag's value, and a few kilobytes of tags can name gigabytes."""
    exif = picture.info.get("exif")
    exif = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return value if value in _TURNS else 1
    except struct.error:
        pass
    return 1


def _in_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """What is transparent shows white."""
    import numpy as np
    import PIL.Image

    picture.load()
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        values = np.asarray(picture)
        grey = (values >> 8).astype(np.uint8)
        grey[values == picture.info.get("transparency", -1)] = 255
        picture = PIL.Image.fromarray(grey)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    white = PIL.Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white

"""Images as people send them, and as nobody should."""

import base64
import io
import os
import random
import struct
import subprocess
import sys
import zlib
from urllib.parse import quote

import numpy as np
import PIL.Image
import pytest
from layerline.engine import images
from layerline.engine.errors import RequestError
from layerline.engine.images import MAX_IMAGE_BYTES, bytes_of, image_of
from PIL import ImageOps

pytestmark = pytest.mark.filterwarnings("error")

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
WHITE, RED = [255, 255, 255], [255, 0, 0]


def noise(width=24, height=16, channels=3):
    return PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(data):
    return image_of({"type": "image", "data": data}, "the image")


def pixels(data):
    image = read(data)
    decoded = image.decode()
    assert (decoded.mode, decoded.size) == ("RGB", image.size)
    return np.asarray(decoded)


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def claiming(kind, width, height, **options):
    """A small file whose header gives another size."""
    data = saved(noise(), kind, **options)
    if kind == "PNG":
        return data[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]
    if kind == "JPEG":
        return data.replace(struct.pack(">BHH", 8, 16, 24), struct.pack(">BHH", 8, height, width), 1)
    if kind == "WEBP":
        return data[:26] + struct.pack("<HH", width, height) + data[30:]
    return data.replace(b",\0\0\0\0" + struct.pack("<HH", 24, 16), b",\0\0\0\0" + struct.pack("<HH", width, height), 1)


@pytest.mark.parametrize("kind", [*FORMATS, "MPO"])
def test_the_first_frame_has_pillows_own_pixels(kind):
    frames = {} if kind == "JPEG" else {"save_all": True, "append_images": [ImageOps.invert(noise())]}
    data = saved(noise(), kind, **frames)
    assert np.array_equal(pixels(data), PIL.Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_it(kind, orientation):
    exif = PIL.Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif.update({0x10F: "A camera's maker", 0x112: orientation})
    data = saved(noise(), kind, exif=exif)
    assert np.array_equal(pixels(data), ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))))


def test_broken_exif_is_passed_over():
    assert pixels(saved(noise(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x01")).shape == (16, 24, 3)


def row(mode, *values, palette=None):
    picture = PIL.Image.new(mode, (len(values), 1))
    for x, value in enumerate(values):
        picture.putpixel((x, 0), value)
    if palette:
        picture.putpalette(palette)
    return picture


@pytest.mark.parametrize(
    ("picture", "options", "expected"),
    [
        (row("RGBA", (0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 0, 128)), {}, [WHITE, RED, [127] * 3]),
        (row("RGBA", (0, 0, 0, 0), (255, 0, 0, 255)), {"kind": "WEBP", "lossless": True}, [WHITE, RED]),
        (row("LA", (0, 0), (9, 255)), {}, [WHITE, [9] * 3]),
        (row("P", 0, 1, palette=[0, 0, 0, *RED]), {"transparency": 0}, [WHITE, RED]),
        (row("P", 0, 1, palette=[0, 0, 0, *RED]), {"transparency": b"\x80\xff"}, [[127] * 3, RED]),
        (row("P", 0, 1, palette=[0, 0, 0, *RED]), {"kind": "GIF", "transparency": 0}, [WHITE, RED]),
        (row("RGB", (1, 2, 3), (255, 0, 0)), {"transparency": (1, 2, 3)}, [WHITE, RED]),
        (row("1", 0, 1), {}, [[0] * 3, WHITE]),
        (row("L", 7, 200), {}, [[7] * 3, [200] * 3]),
        (row("I;16", 0, 100 * 257, 65535), {}, [[0] * 3, [100] * 3, WHITE]),
        (row("I;16", 300, 301), {"transparency": 300}, [WHITE, [1] * 3]),
        (row("CMYK", (0, 255, 255, 0)), {"kind": "JPEG", "quality": 100}, [RED]),
    ],
)
def test_every_mode_becomes_rgb_on_white(picture, options, expected):
    assert pixels(saved(picture, **options))[0].tolist() == expected


def test_transparency_blends_as_in_transformers():
    picture = noise(256, 256, 4)
    expected = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    assert np.array_equal(pixels(saved(picture)), expected)


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
        lambda data: "data:image/jpeg;charset=utf-8;BASE64, " + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        lambda data: "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: "data:image/png;base64," + quote(base64.encodebytes(data), safe=""),
        lambda data: base64.b64encode(data).decode(),
    ],
)
def test_base64_as_people_send_it(spell, monkeypatch):
    monkeypatch.setattr(images, "_SLICE", 7)
    for data in (saved(noise()) + bytes(extra) for extra in range(3)):
        for url in spell(data), {"url": spell(data), "detail": "auto"}:
            assert image_of({"type": "image_url", "image_url": url}, "it").data == data


def test_no_url_or_path_is_opened(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(noise()))
    for url in str(path), path.as_uri(), "https://example.invalid/a.png", "":
        with pytest.raises(RequestError, match="never opened: send the image's bytes"):
            image_of({"type": "image_url", "image_url": {"url": url}}, "it")
    for part in {"type": "image", "data": str(path)}, {"type": "image", "data": path}, {"type": "image_url"}:
        with pytest.raises(RequestError, match="malformed"):
            image_of(part, "it")


@pytest.mark.parametrize(
    ("url", "phrase"),
    [("data:image/svg+xml,<svg/>", "no base64"), ("data:;base64,a.png", "not valid"), ("data:;base64,é", "not valid")],
)
def test_a_bad_data_url_is_refused(url, phrase):
    with pytest.raises(RequestError, match=phrase):
        image_of({"type": "image_url", "image_url": url}, "it")


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0", "is HEIC.*convert it"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "is AVIF.*convert it"),
        (b"%PDF-1.7", "is PDF.*convert it"),
        (b"<svg xmlns=''/>", "is SVG.*convert it"),
        (saved(noise(), "TIFF"), "is TIFF.*convert it"),
        (saved(noise(), "BMP"), "not a known kind.*convert it"),
        (b"", "is empty"),
        (saved(noise())[:33] + chunk(b"prIv", b"") * 100_000 + saved(noise())[33:], "damaged"),
        *((claiming(kind, side, side), "megapixels") for kind in ("PNG", "GIF") for side in (9000, 10_000, 60_000)),
        (claiming("WEBP", 9000, 9000), "megapixels"),
        (claiming("PNG", 60_000_000, 1), "has a side of over"),
        (claiming("JPEG", 17_000, 17_000), "megapixels"),
        (claiming("JPEG", 12_000, 9000, progressive=True), "megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_header_is_enough_to_refuse(data, phrase):
    with pytest.raises(RequestError, match=f"^the image .*{phrase}"):
        read(data)


def test_too_many_bytes_are_refused():
    url = "data:;base64," + "AAAA" * (MAX_IMAGE_BYTES // 3 + 1)
    for part in {"type": "image", "data": bytes(MAX_IMAGE_BYTES + 1)}, {"type": "image_url", "image_url": url}:
        with pytest.raises(RequestError, match="larger than 40 MiB"):
            bytes_of(part, "it")


def test_phones_photos_pass_and_the_largest_are_halved(monkeypatch):
    for size in (8160, 6144), (9248, 6936):
        assert read(claiming("JPEG", *size)).size == size
    for width, height in (12_000, 9000), (16_320, 12_240):
        assert read(claiming("JPEG", width, height)).size == (width // 2, height // 2)
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 200)
    assert pixels(saved(noise(25, 17), "JPEG")).shape == (9, 13, 3)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(kind):
    data = saved(noise(64, 64), kind)
    for length in 5, 30, len(data) // 2:
        with pytest.raises(RequestError, match="damaged or incomplete"):
            pixels(data[:length])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_mutated_image_is_decoded_or_refused(kind, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 10**6)
    original, draw, refused = saved(noise(channels=3 if kind == "JPEG" else 4), kind), random.Random(0), 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 200))):
        data = bytearray(original)
        for _ in range(3):
            data[draw.randrange(draw.choice([40, len(data)]))] = draw.randrange(256)
        try:
            pixels(bytes(data))
        except RequestError:
            refused += 1
    assert refused


def test_pillow_is_loaded_only_for_an_image():
    code = "import sys, layerline.engine.images, layerline.client; sys.exit(bool({'PIL', 'numpy'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""Large pictures take a leaner way than Pillow's, and come out as Pillow gives them."""

import io

import numpy as np
import pytest
from PIL import Image

from pipit_model.inputs import lean_decoders, pictures
from pipit_model.inputs.errors import InputError, InputTooLargeError

NOISE = np.random.default_rng(0).integers(0, 256, (53, 71, 4), np.uint8)
FORMS = [
    ("WEBP", 3, {}),
    ("WEBP", 4, {}),
    ("WEBP", 4, {"lossless": True}),
    ("AVIF", 3, {}),
    ("AVIF", 4, {}),
    ("AVIF", 3, {"subsampling": "4:4:4"}),
    ("BMP", 3, {}),
]


def saved(kind, channels, **options):
    Image.fromarray(NOISE[..., :channels]).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "channels", "options"), FORMS)
def test_the_pixels_are_pillows(kind, channels, options):
    data = saved(kind, channels, **options)
    pixels = lean_decoders.decoder_for(Image.open(io.BytesIO(data)))(data)
    np.testing.assert_array_equal(pixels, np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize(("orientation", "more"), [*((turn, 0) for turn in range(1, 9)), (1, 1)])
@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
def test_turned_and_animated_pictures_are_as_small_ones(monkeypatch, kind, more, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    frames = [Image.fromarray(NOISE[::-1])] * more
    data = saved(kind, 4, exif=exif, save_all=bool(more), append_images=frames)
    image = pictures.ImageInput((3, 12, 17), (12, 17), "bilinear", (0,) * 3, (1,) * 3)
    expected = image.decode(data)
    monkeypatch.setattr(pictures, "_LEAN_PIXELS", 0)
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 500)
    np.testing.assert_array_equal(image.decode(data), expected)


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "BMP"])
def test_a_file_that_is_cut_short_is_refused(monkeypatch, kind):
    monkeypatch.setattr(pictures, "_LEAN_PIXELS", 0)
    with pytest.raises(InputError, match="not an image" if kind == "AVIF" else "cut short"):
        pictures.open_picture(saved(kind, 3)[:-500])


def test_a_webp_is_refused_by_its_header(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    with pytest.raises(InputTooLargeError, match="71x53"):
        pictures.open_picture(saved("WEBP", 3)[:40])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"])
def test_a_picture_is_known_by_its_start(kind):
    assert pictures.is_picture(saved(kind, 3)[:200])


@pytest.mark.parametrize("header", [b"BMI,age", b"P1,P2", b"P5 score,age", b"II,III", b"MM+,b"])
def test_a_table_that_starts_like_a_picture_is_none(header):
    assert not pictures.is_picture(header + b"\n1,2" * 50)

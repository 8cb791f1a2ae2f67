import io

import numpy as np
import pytest
from PIL import Image, ImageFile

from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput, finite_floats, is_picture

# Gives back the pixels of a 4x6 picture, from 0 to 255.
PLAIN = ImageInput((3, 4, 6), (4, 6), "nearest", (0, 0, 0), (1 / 255,) * 3)
UPRIGHT = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def filled(mode, colour):
    picture = Image.new(mode, (6, 4), colour)
    if mode == "P":
        picture.putpalette([0, 0, 0, 10, 20, 30])
    return picture


# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_picture_is_turned_upright(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(STORED[orientation]), kind, exif=exif, lossless=True)
    np.testing.assert_allclose(PLAIN.decode(data), UPRIGHT.transpose(2, 0, 1), atol=1e-3)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(filled("L", 77)), 77),
        (saved(filled("1", 1)), 255),
        (saved(filled("LA", (0, 0))), 255),
        (saved(filled("LA", (0, 51))), 204),
        (saved(filled("RGBA", (255, 0, 0, 51))), (255, 204, 204)),
        (saved(filled("RGB", (1, 2, 3)), transparency=(1, 2, 3)), 255),
        (saved(filled("P", 1)), (10, 20, 30)),
        (saved(filled("P", 1), "GIF", transparency=1), 255),
        (saved(filled("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
        (saved(filled("I;16", 32896)), 128),
        (saved(filled("I;16", 32896), "TIFF"), 128),
        (saved(filled("I;16", 32896), "PPM"), 128),
        (saved(filled("I;16", 32896), transparency=32896), 255),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_every_mode_gives_what_a_viewer_shows(data, colour):
    expected = np.broadcast_to(colour, (4, 6, 3))
    np.testing.assert_allclose(PLAIN.decode(data).transpose(1, 2, 0), expected, atol=1e-3)


def test_a_grey_model_takes_the_luma_of_a_colour_picture():
    grey = ImageInput((1, 2, 2), 2, "bilinear", (0.5,), (0.25,))
    expected = np.full((1, 2, 2), (round(0.587 * 255) / 255 - 0.5) / 0.25)
    np.testing.assert_allclose(grey.decode(saved(filled("RGB", (0, 255, 0)))), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "error", "cause"),
    [
        ((14000, 14000), InputTooLargeError, "the limit is 64,000,000"),
        ((8001, 8000), InputTooLargeError, "8001x8000"),
        ((1, 20000), InputError, "1x20000"),
    ],
)
def test_a_huge_picture_is_refused_before_it_is_decoded(monkeypatch, size, error, cause):
    data = saved(Image.new("1", size), compress_level=1)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(error, match=cause):
        PLAIN.decode(data)


def test_a_broken_file_names_the_cause():
    jpeg = saved(Image.effect_noise((200, 200), 50), "JPEG")
    cases = {jpeg[: len(jpeg) // 2]: "cut short", b"": "empty", b"<html>": "not an image.*html"}
    for data, cause in cases.items():
        with pytest.raises(InputError, match=cause):
            PLAIN.decode(data)


def test_a_preprocessed_tensor_is_checked():
    assert PLAIN.as_batch(np.ones((3, 4, 6))).shape == (1, 3, 4, 6)
    with pytest.raises(InputError, match=r"\[2, 4, 6, 3\]; expected \[N, 3, 4, 6\]"):
        PLAIN.as_batch(np.ones((2, 4, 6, 3)))
    with pytest.raises(InputError, match="image 2"):
        finite_floats(np.ones((2, 3, 4, 6)) * [[[[1]]], [[[1e39]]]])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"])
def test_a_picture_is_known_by_its_start_and_refused_if_that_is_all(kind):
    noise = np.random.default_rng(0).integers(0, 256, (53, 71, 3), np.uint8)
    data = saved(Image.fromarray(noise), kind)
    assert is_picture(data[:200])
    with pytest.raises(InputError, match="not an image" if kind == "AVIF" else "cut short"):
        PLAIN.decode(data[:-500])


@pytest.mark.parametrize("header", [b"BMI,age", b"P1,P2", b"P5 score,age", b"II,III", b"MM+,b"])
def test_a_table_that_starts_like_a_picture_is_none(header):
    assert not is_picture(header + b"\n1,2" * 50)

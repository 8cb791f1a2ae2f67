"""The lists and numbers in a classifier's JSON files, checked as `Config` checks the rest."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.classifiers.tables import FLOAT32_MAX
from pipit_model.inputs.pictures import MAX_PIXELS, ImageInput


def allow_only(config: Config, *keys: str) -> None:
    """A key that we would skip might change what the model computes."""
    for key in config.values:
        if key not in keys:
            raise CheckpointError(
                f"{config.path}: the key `{key}` is unknown here; expected {', '.join(keys)}"
            )


def real(config: Config, key: str, default: float | None = None) -> float:
    value = config.get(key, default)
    if not _is_real(value):
        raise config.error(key, "a finite number")
    return float(value)


def reals(config: Config, key: str, count: int) -> tuple[float, ...] | None:
    if (values := config.get(key)) is None:
        return None
    if not isinstance(values, list) or len(values) != count or not all(map(_is_real, values)):
        raise config.error(key, f"a list of {count} finite numbers")
    return tuple(map(float, values))


def per_channel(
    config: Config, key: str, channels: int, default: object = None
) -> tuple[float, ...]:
    value = config.get(key, default)
    values = value if isinstance(value, list | tuple) else [value] * channels
    if len(values) != channels or not all(map(_is_real, values)):
        raise config.error(key, f"a number, or one for each of {channels} channels")
    return tuple(map(float, values))


def integers(
    config: Config, key: str, count: int, *, least: int = 1, default: int | None = None
) -> tuple[int, ...]:
    values = config.get(key, [default] * count)
    if (
        not isinstance(values, list)
        or len(values) != count
        or not all(type(value) is int and least <= value < 2**16 for value in values)
    ):
        raise config.error(key, f"a list of {count} integers from {least} to {2**16 - 1}")
    return tuple(values)


def pair(
    config: Config, key: str, *, least: int = 1, default: int | None = None
) -> tuple[int, int]:
    down, across = integers(config, key, 2, least=least, default=default)
    return down, across


def sections(config: Config, key: str) -> list[Config]:
    values = config.get(key)
    if not isinstance(values, list) or {*map(type, values)} != {dict}:
        raise config.error(key, "a list of objects")
    return [Config(config.path, value) for value in values]


def checked_image(config: Config, image: ImageInput) -> ImageInput:
    channels, height, width = image.shape
    rows, columns = (image.resize,) * 2 if isinstance(image.resize, int) else image.resize
    if channels not in (1, 3):
        fault = f"pictures must have 1 or 3 channels, not {channels}"
    elif rows < height or columns < width or rows * columns > MAX_PIXELS:
        fault = f"pictures cannot be resized to {image.resize} and then cropped to {height}x{width}"
    elif min(image.std) <= 0:
        fault = f"the std of the pixels is {list(image.std)}; it must be positive"
    else:
        return image
    raise CheckpointError(f"{config.path}: {fault}")


def _is_real(value: object) -> bool:
    return isinstance(value, int | float) and type(value) is not bool and abs(value) <= FLOAT32_MAX

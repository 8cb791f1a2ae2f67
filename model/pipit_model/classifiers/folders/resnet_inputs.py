"""The preprocessing and the labels of a model of pictures, in each library's convention."""

import json
from importlib import resources

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.labels import read_labels
from pipit_model.checkpoint.source import PREPROCESSOR_FILE
from pipit_model.classifiers.folders import fields
from pipit_model.inputs.pictures import FILTERS, ImageInput

# What torchvision's IMAGENET1K_V1 weights use, and most fine-tuned ResNets after them.
_IMAGENET = ImageInput(
    (3, 224, 224), 256, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "even"
)
_WARP_FROM = 384  # from this size on, transformers' ConvNext processor does not crop
_FAMILIES = {
    family + suffix: family
    for family in ("ConvNext", "ViT")
    for suffix in ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
}


def preprocessing(config: Config, channels: int) -> ImageInput:
    path = config.path.with_name(PREPROCESSOR_FILE)
    if "pretrained_cfg" in config.values:
        return _timm(config.section("pretrained_cfg"), channels)
    if "architecture" in config.values:  # timm's older files keep the same keys at the top
        return _timm(config, channels)
    if path.exists() or config.get("model_type") == "resnet" or channels != 3:
        return processor(Config.read(path), channels)
    return _IMAGENET


def labels(config: Config, outputs: int) -> tuple[str, ...]:
    key = next((k for k in ("id2label", "label_names", "labels") if config.get(k)), None)
    names = _unnamed(outputs) if key is None else read_labels(config, key)
    if len(names) not in (outputs, max(outputs, 2)):
        raise config.error(key or "id2label", f"{outputs} labels, one for each of the outputs")
    return with_opposite(names)


def with_opposite(names: tuple[str, ...]) -> tuple[str, ...]:
    """A model with one output chooses between its label and the opposite."""
    return (f"not {names[0]}", *names) if len(names) == 1 else names


def _unnamed(outputs: int) -> tuple[str, ...]:
    file = resources.files("pipit_model.classifiers.folders") / "imagenet_labels.json"
    imagenet = json.loads(file.read_bytes())["labels"]
    return tuple(imagenet if outputs == len(imagenet) else map(str, range(max(outputs, 2))))


def _timm(settings: Config, channels: int) -> ImageInput:
    _, height, width = fields.integers(settings, "input_size", 3)
    kept = settings.positive("crop_pct", 0.875)
    crops = settings.one_of("crop_mode", ["center", "squash"], "center") == "center"
    if crops and height != width:
        raise settings.error("input_size", "square, when `crop_mode` is center")
    image = ImageInput(
        (channels, height, width),
        int(height / kept) if crops else (int(height / kept), int(width / kept)),
        settings.one_of("interpolation", FILTERS, "bicubic"),
        fields.per_channel(settings, "mean", channels, _IMAGENET.mean),
        fields.per_channel(settings, "std", channels, _IMAGENET.std),
        "even",
    )
    return fields.checked_image(settings, image)


def processor(settings: Config, channels: int, usual: str = "ConvNext") -> ImageInput:
    """From transformers' preprocessor_config.json."""
    key = "feature_extractor_type"
    if "image_processor_type" in settings.values:
        key = "image_processor_type"
    family = settings.choice(key, _FAMILIES, f"{usual}ImageProcessor")
    if not settings.flag("do_resize", True):
        raise settings.error("do_resize", "true, since pictures are batched at one size")
    resize: int | tuple[int, int]
    if family == "ViT":
        settings.refuse("do_center_crop")
        resize = height, width = settings.height_and_width("size", 224)
    else:
        if isinstance(settings.get("size"), dict):
            height = width = settings.section("size").size("shortest_edge")
        else:
            height = width = settings.size("size", _WARP_FROM)
        uncropped = int(height / settings.positive("crop_pct", 0.875))
        resize = uncropped if height < _WARP_FROM else (height, width)
    filters = {int(choice): name for name, choice in FILTERS.items()}
    resample = settings.get("resample", int(FILTERS["bilinear" if family == "ViT" else "bicubic"]))
    if type(resample) is not int or resample not in filters:
        raise settings.error("resample", "one of Pillow's filters, 0 to 5")
    mean, std = (0.0,) * channels, (1.0,) * channels
    if settings.flag("do_normalize", True):
        mean = fields.per_channel(settings, "image_mean", channels, 0.5)
        std = fields.per_channel(settings, "image_std", channels, 0.5)
    rescales = settings.flag("do_rescale", True)
    scale = 255 * (settings.positive("rescale_factor", 1 / 255) if rescales else 1)
    mean, std = (tuple(value / scale for value in values) for values in (mean, std))
    image = ImageInput((channels, height, width), resize, filters[resample], mean, std)
    return fields.checked_image(settings, image)

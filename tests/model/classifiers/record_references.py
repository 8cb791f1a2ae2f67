"""Records what timm and torchvision answer, since neither loads beside the CPU build of torch.

Run it in an environment of its own, with timm, torchvision and scikit-learn. It rewrites
data/references.json. The tests import `pictures` and `seeded_weights` from here.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

REFERENCES = Path(__file__).parent / "data" / "references.json"
TIMM_MODEL = "timm/resnet18.a1_in1k"


def pictures():
    import sklearn

    photos = Path(sklearn.__file__).parent / "datasets" / "images"
    cat = Path(__file__).parents[3] / "docs" / "samples" / "cat.jpg"
    return [cat, photos / "china.jpg", photos / "flower.jpg"]


def seeded_weights(shapes):
    """Weights that follow from their names alone, so that only their shapes need recording."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if len(shape) > 1:
            noise *= (3 / np.prod(shape[1:])) ** 0.5
        else:
            noise = noise / 4 + name.endswith(("running_var", "weight"))
        weights[name] = torch.tensor(noise, dtype=torch.float32)
    return weights


def record_timm():
    import timm

    model = timm.create_model(f"hf_hub:{TIMM_MODEL}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    records = {}
    for path in pictures():
        x = transform(Image.open(path).convert("RGB"))
        top = model(x[None]).softmax(1)[0].topk(5)
        records[path.name] = {
            "top": top.indices.tolist(),
            "probabilities": top.values.tolist(),
            "pixels": x.flatten()[::5003].tolist(),
        }
    return {"version": timm.__version__, "pictures": records}


def record_torchvision():
    import torchvision
    from torchvision.models import resnet

    transform = resnet.ResNet50_Weights.IMAGENET1K_V1.transforms()
    x = torch.stack([transform(Image.open(path).convert("RGB")) for path in pictures()])
    models = {
        "basic": resnet.ResNet(resnet.BasicBlock, [2, 1, 1, 1], 7),
        "grouped": resnet.ResNet(resnet.Bottleneck, [1, 2, 1, 1], 7, groups=4, width_per_group=8),
    }
    records = {}
    for name, model in models.items():
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        model.load_state_dict(seeded_weights(shapes))
        records[name] = {"shapes": shapes, "logits": model.eval()(x).tolist()}
    return {"version": torchvision.__version__, "models": records}


if __name__ == "__main__":
    with torch.no_grad():
        found = {"timm": record_timm(), "torchvision": record_torchvision()}
    REFERENCES.write_text(json.dumps(found) + "\n")

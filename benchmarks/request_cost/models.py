"""Real tokenizers and input shapes on tiny random networks, which leave the front end's share."""

import shutil
from pathlib import Path

import torch

from pipit_model import export_classifier
from pipit_model.checkpoint.source import locate
from pipit_model.classifiers.tables import CategoryColumn
from tests.support.tiny_decoder import save_tiny_decoder
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import save_tiny_model


def save_models(folder: Path) -> list[str]:
    """The arguments of `pipit serve`."""
    save_tiny_decoder(folder / "gpt2", locate("openai-community/gpt2", None))
    smol = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    save_tiny_model(folder / "smol", "llama", vocab_size=49152, max_position_embeddings=8192)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol / name, folder / "smol")
    names = tuple(map(str, range(1000)))
    wide = torch.nn.Sequential(torch.nn.Linear(1000, 4), torch.nn.Linear(4, 1000))
    export_classifier(wide, folder / "wide", labels=names, columns=[CategoryColumn("c", names)])
    pictures = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000)
    )
    export_classifier(pictures, folder / "pictures", labels=names, image_shape=(3, 224, 224))
    save_tiny_encoder(folder / "embedder", hidden_size=384, num_hidden_layers=1)
    save_tiny_encoder(folder / "reranker", head="AutoModelForSequenceClassification", num_labels=1)
    saved = "gpt2", "smol", "wide", "pictures", "embedder", "reranker"
    return ["digits", *(str(folder / name) for name in saved)]

"""Each kind of file that the docs promise to read, written by its own tool, through `pipit`.

timm and torchvision do not load beside this torch, so their answers are the recorded ones.
"""

import subprocess
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from pipit_model import export_classifier
from pipit_model.checkpoint.source import locate
from pipit_server import LanguageModel
from pipit_server.kinds import checkpoint_type
from tests.model.classifiers.record_references import TIMM_MODEL, pictures, seeded_weights
from tests.model.classifiers.test_resnets import RECORDED, tiny_resnet
from tests.support.mock_hub import mock_hub
from tests.support.producers import TEMPLATE, save_adapter, tiny_tokenizer, trained_bpe
from tests.support.servers import PIPIT, clean_environment, serving
from tests.support.tiny_models import reference_logprobs, save_tiny_model, tiny_model

pytestmark = pytest.mark.slow

TEXT = "the pipit's song, at 12345 <pad>"
CHAT = [{"role": "system", "content": "sing"}, {"role": "user", "content": "the pipit"}]
CAT = pictures()[0]


def pipit(*arguments):
    command = [*PIPIT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert result.returncode == 0, result.stderr
    return result.stdout


def save_decoders(root):
    """The model that each folder holds."""
    models = {
        "whole": save_tiny_model(root / "whole"),
        "sharded": tiny_model("llama").bfloat16(),
        "old-layout": save_tiny_model(root / "old-layout", "qwen2"),
        "downloaded": save_tiny_model(root / "downloaded", "qwen3"),
    }
    tiny_tokenizer(chat_template=TEMPLATE, add_bos_token=True).save_pretrained(root / "whole")
    models["sharded"].save_pretrained(root / "sharded", max_shard_size="40KB")
    models["sharded"] = transformers.AutoModelForCausalLM.from_pretrained(
        root / "sharded", dtype=torch.float32
    )
    trained_bpe().save_model(str(root / "old-layout"))
    templates = {"default": TEMPLATE, "tool_use": "unused"}
    for name, in_files in (("downloaded", True), ("sharded", False)):
        kind = transformers.Qwen2Tokenizer if in_files else transformers.GPT2Tokenizer
        tokenizer = tiny_tokenizer(kind, chat_template=templates)
        tokenizer.save_pretrained(root / name, save_jinja_files=in_files)
    trained_bpe().save(str(root / "sharded/tokenizer.json"))

    models["adapter"] = save_adapter(root / "adapter", root / "whole")
    models["padded"] = save_adapter(
        root / "padded", root / "downloaded", vocab_size=301, base_name="org/downloaded"
    )
    models["padded"].config.save_pretrained(root / "padded")
    tiny_tokenizer(pad_token="<pad>", chat_template=TEMPLATE).save_pretrained(root / "padded")
    return models


def save_picture_models(root):
    """The probabilities that each folder's model gives the cat."""
    expected = {}
    for name, processor in [("convnext", None), ("vit", transformers.ViTImageProcessorPil())]:
        model, processor = tiny_resnet(root / name, processor)
        expected[name] = model(**processor(Image.open(CAT), return_tensors="pt")).logits[0]

    recorded = RECORDED["torchvision"]["models"]["basic"]
    (root / "torchvision").mkdir()
    save_file(seeded_weights(recorded["shapes"]), root / "torchvision/model.safetensors")
    expected["torchvision"] = torch.tensor(recorded["logits"][0])

    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    module = nn.Sequential(*layers)
    export_classifier(module, root / "exported", labels="abcde", image_shape=(3, 8, 8))
    pixels = np.array(Image.open(CAT).resize((8, 8), Image.Resampling.BILINEAR))
    expected["exported"] = module(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0]
    return {name: logits.softmax(0).tolist() for name, logits in expected.items()}


def birds():
    """Both columns are needed for the label, and some cells are gaps of pandas' own kinds."""
    random = np.random.default_rng(0)
    is_heavy, is_shy = random.random((2, 200)) < 0.5
    table = pd.DataFrame(
        {
            "mass, g": np.where(is_heavy, 2500, 1500) + random.normal(0, 30, 200).round(2),
            "manner": pd.Categorical(np.where(is_shy, 'shy, "very"', "b\u00f6ld")),
            "rings": pd.array([None, 1, 2, 3] * 50, dtype="Int64"),
            "is_tagged": [True, False] * 100,
        }
    )
    return table.assign(kind=np.where(is_heavy & is_shy, "rail", "pipit"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, timm = tmp_path_factory.mktemp("producers"), locate(TIMM_MODEL, checkpoint_type)
    made = SimpleNamespace(root=root, decoders=save_decoders(root), cat=save_picture_models(root))
    birds().to_csv(root / "birds.csv")
    pipit("train", "mlp", root / "birds.csv", "--label", "kind", "--out", root / "birds")
    on_hub = ("downloaded", "padded", "vit")
    with mock_hub(root / "home") as hub:
        for name in on_hub:
            hub.publish(f"org/{name}", root / name)
        huggingface_hub.snapshot_download("org/downloaded")
        huggingface_hub.hf_hub_download("org/vit", "model.safetensors")
        names = [*made.decoders, *made.cat, "birds"]
        sources = [f"org/{name}" if name in on_hub else root / name for name in names]
        flags = "--dtype", "float32", "--threads", 1, "--kv-cache-tokens", 256
        with serving(*sources, f"timm={timm}", *flags, environment=hub.environment) as made.server:
            yield made


@pytest.mark.parametrize(
    "name", ["whole", "sharded", "old-layout", "downloaded", "adapter", "padded"]
)
def test_decoders_give_their_librarys_tokens_and_logprobs(made, name):
    # Each folder's own tokenizer, or else its base's.
    folder = made.root / ("whole" if name == "adapter" else name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [({"prompt": TEXT}, tokenizer.encode(TEXT))]
    if name != "old-layout":
        prompts.append(({"messages": CHAT}, tokenizer.apply_chat_template(CHAT)["input_ids"]))
    for prompt, ids in prompts:
        assert made.server.post("/tokenize", {"model": name} | prompt)["tokens"] == ids
        how = {"temperature": 0, "max_tokens": 6, "logprobs": 0, "ignore_eos": True}
        reply = made.server.generate(model=name, **prompt, **how)
        expected = reference_logprobs(made.decoders[name], ids + reply["token_ids"])
        best = expected[len(ids) - 1 : -1].max(1)
        assert reply["token_ids"] == best.indices.tolist()
        logprobs = [entry["logprob"] for entry in reply["logprobs"]]
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def test_an_adapter_in_inspect_and_the_library(made):
    folder = made.root / "adapter"
    total = next(line for line in pipit("inspect", folder).splitlines() if "total" in line)
    assert total.split() == ["total", f"{made.decoders['whole'].num_parameters():,}"]
    how = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    model = LanguageModel(folder, device="cpu", dtype="float32", kv_cache_tokens=256)
    [reply] = model.generate(TEXT, progress=False, **how)
    served = (made.server.generate(model=n, prompt=TEXT, **how) for n in ("adapter", "whole"))
    assert [list(reply.token_ids) == other["token_ids"] for other in served] == [True, False]


def classify(made, name, data, **options):
    response = made.server.http.post("/classify", params={"model": name} | options, content=data)
    assert response.status_code == 200, response.text
    return response.json()["results"]


@pytest.mark.parametrize("name", ["convnext", "vit", "torchvision", "exported", "timm"])
def test_picture_models_give_their_librarys_probabilities(made, name):
    if name == "timm":
        recorded = RECORDED["timm"]["pictures"][CAT.name]
        index, score = recorded["top"][0], recorded["probabilities"][0]
    else:
        index, score = np.argmax(made.cat[name]), max(made.cat[name])
    [result] = classify(made, name, CAT.read_bytes())
    assert (result["index"], result["score"]) == (index, pytest.approx(score, abs=1e-4))


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"index": False, "sep": "\t", "encoding": "utf-16"},
        {"sep": ";", "decimal": ",", "encoding": "cp1252", "lineterminator": "\r\n"},
        {"index": False, "na_rep": "NA", "quoting": 1, "encoding": "utf-8-sig"},
    ],
    ids=str,
)
def test_a_model_trained_on_pandas_table_reads_its_other_styles(made, tmp_path, style):
    table = birds()
    table.drop(columns="kind").to_csv(tmp_path / "table", **style)
    named = {"encoding": "cp1252"} if style.get("encoding") == "cp1252" else {}
    results = classify(made, "birds", (tmp_path / "table").read_bytes(), **named)
    assert [result["label"] for result in results] == list(table.kind)

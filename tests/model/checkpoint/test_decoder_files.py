"""Checkpoints as people save them, and as they break."""

import json
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import fingerprint
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from tests.support.references import assert_matches_transformers
from tests.support.servers import serving
from tests.support.tiny_models import reference_logprobs, save_tiny_model, tiny_model


def rewrite_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "new.safetensors")
    (folder / "new.safetensors").rename(folder / "model.safetensors")


def rewrite_config(folder, remove=(), file="config.json", **changes):
    config = json.loads((folder / file).read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / file).write_text(json.dumps(kept | changes))


TOKENS = "transformer.wte.weight"
SPELLINGS = {
    "no prefix": lambda t: {name.removeprefix("transformer."): t[name] for name in t},
    "mask buffers": lambda t: (
        t
        | {
            "transformer.h.0.attn.bias": torch.ones(1, 1, 128, 128, dtype=torch.bool),
            "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
        }
    ),
    "head stored twice": lambda t: t | {"lm_head.weight": t[TOKENS]},
    "only the head": lambda t: {"lm_head.weight" if n == TOKENS else n: t[n] for n in t},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_model(tmp_path, spelling):
    model = save_tiny_model(tmp_path)
    rewrite_tensors(tmp_path, SPELLINGS[spelling])
    assert DecoderCheckpoint.open(tmp_path).parameters == model.num_parameters()
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_shards_of_any_float_type_beside_a_stray_file(tmp_path, family, dtype):
    model = tiny_model(family)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("model-*"))) > 2
    save_file({TOKENS: torch.zeros(1)}, tmp_path / "model-stray.safetensors")
    assert_matches_transformers(tmp_path, model.float())


def test_a_head_that_differs_is_used_even_if_the_config_says_tied(tmp_path):
    model = save_tiny_model(tmp_path, tie_word_embeddings=False)
    rewrite_config(tmp_path, tie_word_embeddings=True)
    assert_matches_transformers(tmp_path, model)


def test_the_version_follows_the_weights_and_not_the_place(tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        save_tiny_model(tmp_path / name, seed=seed)
    a, b, c = (fingerprint(DecoderCheckpoint.open(tmp_path / name).files) for name in "abc")
    assert a == b != c


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    tiny_model().save_pretrained(folder, max_shard_size="40KB")
    next(folder.glob("model-00002*")).unlink()


BIAS = "transformer.h.1.attn.c_attn.bias"
FAULTS = {
    f"lack the tensor `{BIAS}`": lambda f: rewrite_tensors(
        f, lambda t: {name: t[name] for name in t if name != BIAS}
    ),
    "model-00002-of-.* is missing": lose_a_shard,
    "model.safetensors is damaged or cut short": lambda f: cut_in_half(f / "model.safetensors"),
    "model.safetensors is a Git LFS pointer": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
    ),
    "pytorch_model.bin holds pickled weights": lambda f: (f / "model.safetensors").rename(
        f / "pytorch_model.bin"
    ),
    "config.json: `model_type` is 'mamba'": lambda f: rewrite_config(f, model_type="mamba"),
    "`architectures`": lambda f: rewrite_config(f, architectures=["GPT2ForTokenClassification"]),
    "`activation_function` is 'mish'": lambda f: rewrite_config(f, activation_function="mish"),
    "`quantization_config`": lambda f: rewrite_config(f, quantization_config={"bits": 4}),
    r"has shape \[48, 192\].*implies \[48, 100\]": lambda f: rewrite_config(f, n_inner=100),
    r"holds `transformer\.h\.1\.": lambda f: rewrite_config(f, n_layer=1),
    "`n_head` is '3'": lambda f: rewrite_config(f, n_head="3"),
    "config.json is not valid JSON": lambda f: cut_in_half(f / "config.json"),
    "config.json is missing": lambda f: (f / "config.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_checkpoint_is_refused_with_the_file_and_the_cause(tmp_path, message):
    save_tiny_model(tmp_path)
    FAULTS[message](tmp_path)
    with pytest.raises(CheckpointError, match=message) as raised:
        DecoderCheckpoint.open(tmp_path)
    assert str(tmp_path) in str(raised.value)


TRAINED_ON = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0} | TRAINED_ON,
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | TRAINED_ON,
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scalings_at_late_positions(tmp_path, scaling, old_layout):
    model = save_tiny_model(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 500.0})
    if old_layout:
        old = {key.removeprefix("rope_"): value for key, value in scaling.items()}
        rewrite_config(tmp_path, ["rope_parameters"], rope_theta=500.0, rope_scaling=old)
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_scaling": {"rope_type": "proportional"}},
        {"partial_rotary_factor": 0.5},
        {"layer_types": ["sliding_attention", "full_attention"]},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, setting):
    save_tiny_model(tmp_path, "qwen2")
    rewrite_config(tmp_path, **setting)
    name = "rope_type` is 'proportional" if "rope_scaling" in setting else next(iter(setting))
    with pytest.raises(CheckpointError, match=name):
        DecoderCheckpoint.open(tmp_path)


@pytest.mark.slow
def test_served_fine_tunes(tmp_path, gpt2_folder):
    """Added tokens with an untied head; a padded vocabulary; and EOS ids from two files."""
    tokenizer = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    tokenizer.add_tokens(["<bird>"])
    tuned = save_tiny_model(tmp_path / "tuned", vocab_size=50258, tie_word_embeddings=False)
    tokenizer.save(str(tmp_path / "tuned" / "tokenizer.json"))

    padded = tiny_model(vocab_size=50304, eos_token_id=2, tie_word_embeddings=False)
    padded.lm_head.weight.data[50257:] *= 100
    assert reference_logprobs(padded, [5]).argmax() >= 50257
    padded.save_pretrained(tmp_path / "padded")
    rewrite_config(tmp_path / "padded", file="generation_config.json", eos_token_id=[2, 7])
    shutil.copy(gpt2_folder / "tokenizer.json", tmp_path / "padded")

    with serving(tmp_path / "tuned", tmp_path / "padded", "--dtype", "float32") as server:
        ids = tokenizer.encode("A <bird> sang").ids
        reply = server.generate(prompt="A <bird> sang", temperature=0, max_tokens=10)
        expected = reference_logprobs(tuned, ids + reply["token_ids"])[len(ids) - 1 : -1]
        assert 50257 in ids
        assert reply["token_ids"] == expected.argmax(1).tolist()

        reply = server.generate(model="padded", prompt=[5], max_tokens=60, logprobs=5, seed=0)
        assert max(rival["id"] for e in reply["logprobs"] for rival in [e, *e["top"]]) < 50257
        for eos in (2, 7):
            reply = server.generate(model="padded", prompt=[5], logit_bias={eos: 100})
            assert (reply["token_ids"], reply["text"], reply["finish_reason"]) == (
                [eos],
                "",
                "stop",
            )

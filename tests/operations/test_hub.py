"""Downloads and the cache, against a mock hub that fails at each file in turn."""

import json
import os
import re
import shutil
import subprocess

import huggingface_hub
import pytest
import transformers

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import locate
from pipit_model.checkpoint.tensors import fingerprint
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_server.cli.main import main
from pipit_server.kinds import checkpoint_type, open_checkpoint
from tests.model.classifiers.test_resnets import tiny_resnet
from tests.support.mock_hub import mock_hub
from tests.support.producers import TEMPLATE, save_adapter, tiny_tokenizer, trained_bpe
from tests.support.servers import PIPIT, clean_environment
from tests.support.tiny_models import save_tiny_model, tiny_model

KINDS = ["sharded", "old-layout", "adapter", "resnet"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("repos")
    tiny_model().save_pretrained(root / "sharded", max_shard_size="200KB")
    tiny_tokenizer(chat_template=TEMPLATE).save_pretrained(root / "sharded")
    save_tiny_model(root / "old-layout")
    trained_bpe().save_model(str(root / "old-layout"))
    (root / "old-layout/added_tokens.json").write_text('{"<pad>": 300}')
    (root / "old-layout/special_tokens_map.json").write_text('{"pad_token": "<pad>"}')
    model = save_adapter(
        root / "adapter", root / "sharded", base_name="org/sharded", task_type="CAUSAL_LM"
    )
    model.config.save_pretrained(root / "adapter")
    (root / "adapter/README.md").unlink()
    tiny_tokenizer(pad_token="<pad>").save_pretrained(root / "adapter")
    tiny_resnet(root / "resnet")
    return root


@pytest.fixture
def hub(tmp_path, folders):
    with mock_hub(tmp_path / "home") as hub:
        hub.files = {kind: hub.publish(f"org/{kind}", folders / kind) for kind in KINDS}
        yield hub


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def update(hub, folder, kind):
    """Publish a commit in which every small file differs, and return its files."""
    folder.mkdir(exist_ok=True)
    for name, data in hub.files[kind].items():
        (folder / name).write_bytes(data if name.endswith(".safetensors") else data + b"\n")
    return hub.publish(f"org/{kind}", folder)


def fill(kind, names):
    """As another program does, which fetches only what it needs."""
    for name in names:
        huggingface_hub.hf_hub_download(f"org/{kind}", name)


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [429, 503, "cut", "hang up"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_passing_fault_at_any_file_fails_the_load_and_leaves_no_trace(hub, kind, fault):
    for name in hub.files[kind]:
        shutil.rmtree(hub.cache, ignore_errors=True)
        hub.faults = {name: fault}
        cause = fault if isinstance(fault, int) else ""
        with pytest.raises(CheckpointError, match=f"org/{kind}: {name}: .*{cause}"):
            locate(f"org/{kind}", checkpoint_type)
        hub.faults = {"*": 503}
        with pytest.raises(CheckpointError, match="503"):
            locate(f"org/{kind}", checkpoint_type)
        hub.faults = {}
        assert contents(locate(f"org/{kind}", checkpoint_type)) == hub.files[kind]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_pull_that_fails_at_any_file_says_so_and_changes_nothing(hub, kind, tmp_path, capsys):
    repo = f"org/{kind}"
    assert main(["pull", repo]) == 0
    for name in ["*", *hub.files[kind]]:
        newer = update(hub, tmp_path / "newer", kind)
        hub.faults = {name: 503}
        capsys.readouterr()
        assert main(["pull", repo]) == 1
        output, problem = capsys.readouterr()
        assert (output, "the hub answered 503" in problem) == ("", True)
        hub.faults, hub.requests = {}, []
        assert (contents(locate(repo, checkpoint_type)), hub.requests) == (hub.files[kind], [])
    assert main(["pull", repo]) == 0
    assert contents(locate(repo, checkpoint_type)) == newer
    # Other programs find what was pulled, too.
    found = huggingface_hub.try_to_load_from_cache(repo, "config.json")
    assert found == str(locate(repo, checkpoint_type) / "config.json")


@pytest.mark.slow
def test_an_adapter_is_not_updated_without_its_new_base(hub, tmp_path):
    assert main(["pull", "org/adapter"]) == 0
    version = fingerprint(DecoderCheckpoint.open(locate("org/adapter", checkpoint_type)).files)
    update(hub, tmp_path / "newer", "adapter")
    config = tmp_path / "newer/adapter_config.json"
    config.write_text(config.read_text().replace("org/sharded", "org/old-layout"))
    hub.publish("org/adapter", tmp_path / "newer")
    hub.faults = {"vocab.json": 503}
    assert main(["pull", "org/adapter"]) == 1
    assert (
        fingerprint(DecoderCheckpoint.open(locate("org/adapter", checkpoint_type)).files) == version
    )


@pytest.mark.slow
@pytest.mark.parametrize("first_by", ["pipit", "another"])
def test_another_program_that_updates_the_cache_changes_nothing(hub, tmp_path, first_by):
    if first_by == "another":
        fill("sharded", hub.files["sharded"])
    folder = locate("org/sharded", checkpoint_type)
    newer = update(hub, tmp_path / "newer", "sharded")
    for names in (["config.json"], newer):
        fill("sharded", names)
        assert locate("org/sharded", checkpoint_type) == folder
    [repo] = huggingface_hub.scan_cache_dir(hub.cache).repos
    assert all(revision.refs for revision in repo.revisions)  # so pruning spares both
    assert contents(locate("org/sharded", checkpoint_type, refresh=True)) == newer


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_any_file_that_another_program_left_out_is_fetched(hub, kind):
    needed = set(hub.files[kind]) - ({"config.json"} if kind == "adapter" else set())
    for name in sorted(needed):
        shutil.rmtree(hub.cache, ignore_errors=True)
        fill(kind, sorted(needed - {name}))
        hub.faults = {name: 429}
        with pytest.raises(CheckpointError, match=f"{name}: the hub answered 429"):
            locate(f"org/{kind}", checkpoint_type)
        hub.faults = {}
        assert contents(locate(f"org/{kind}", checkpoint_type)).keys() >= needed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"), [("adapter", "tokenizer.json"), ("resnet", "preprocessor_config.json")]
)
def test_offline_a_file_that_may_matter_is_named(hub, monkeypatch, kind, name):
    fill(kind, hub.files[kind].keys() - {name})
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match=f"{name}.*HF_HUB_OFFLINE.*pipit pull org/{kind}"):
        locate(f"org/{kind}", checkpoint_type)


@pytest.mark.parametrize("saved_as", ["LlamaModel", "LlamaForCausalLM"])
def test_a_decoder_that_embeds_is_known_though_its_chain_was_left_out(
    hub, monkeypatch, tmp_path, saved_as
):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    getattr(transformers, saved_as)(config).save_pretrained(folder := tmp_path / "embedder")
    files = ["config.json", "model.safetensors"]  # all that transformers' AutoModel would fetch
    chain = [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(chain))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    hub.publish("org/embedder", folder)
    fill("embedder", files)
    with monkeypatch.context() as offline:
        go_offline(offline)
        with pytest.raises(CheckpointError, match=r"modules\.json.*pipit pull org/embedder"):
            open_checkpoint("org/embedder")
    _, checkpoint = open_checkpoint("org/embedder")
    assert (checkpoint.kind, checkpoint.head.pooling) == ("embedding", ("lasttoken",))


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize(
    "filled_by", [lambda repo: locate(repo, checkpoint_type), huggingface_hub.snapshot_download]
)
def test_a_whole_cache_asks_nothing(hub, caplog, filled_by, is_mirror):
    hub.is_mirror = is_mirror
    for kind in KINDS:
        filled_by(f"org/{kind}")
        hub.requests = []
        assert (contents(locate(f"org/{kind}", checkpoint_type)), hub.requests) == (
            hub.files[kind],
            [],
        )
    assert "pipit pull" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["offline", 503, "hang up"])
def test_a_cache_with_no_notes_of_missing_files_starts_without_the_hub(
    hub, monkeypatch, caplog, outage
):
    """As the first release left it, behind a mirror."""
    fill("old-layout", hub.files["old-layout"])
    hub.faults, hub.requests = {"*": outage}, []
    if outage == "offline":
        go_offline(monkeypatch)
    assert contents(locate("org/old-layout", checkpoint_type)) == hub.files["old-layout"]
    assert len(hub.requests) <= 1
    assert re.search(r"modules\.json.*`pipit pull org/old-layout` settles it", caplog.text)


@pytest.mark.parametrize("outage", ["offline", "hang up"])
def test_without_the_hub_a_pull_finds_what_is_cached(hub, monkeypatch, capsys, caplog, outage):
    assert main(["pull", "org/adapter"]) == 0
    online = capsys.readouterr().out
    hub.faults = {"*": outage}
    if outage == "offline":
        go_offline(monkeypatch)
    assert (main(["pull", "org/adapter"]), capsys.readouterr().out) == (0, online)
    assert "may not be the newest" in caplog.text
    assert main(["pull", "org/resnet"]) == 1
    assert "cannot fetch org/resnet" in capsys.readouterr().err


@pytest.mark.slow
def test_a_read_only_cache_serves_without_the_hub_and_a_pull_fails(hub, tmp_path):
    fill("old-layout", hub.files["old-layout"])
    update(hub, tmp_path / "newer", "old-layout")
    subprocess.run(["chmod", "-R", "a-w", hub.cache], check=True)
    # Root may write anywhere, unless it gives that right up.
    unprivileged = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]

    def pipit(command):
        return subprocess.run(
            [*unprivileged, *PIPIT, command, "org/old-layout"],
            capture_output=True,
            text=True,
            env=clean_environment(**hub.environment),
        )

    hub.requests = []
    assert ("decoder of 2 layers" in pipit("inspect").stdout, hub.requests) == (True, [])
    pulled = pipit("pull")
    assert (pulled.returncode, "Permission denied" in pulled.stderr) == (1, True)
    subprocess.run(["chmod", "-R", "u+w", hub.cache], check=True)


@pytest.mark.parametrize(
    ("kind", "file", "change"),
    [
        ("sharded", "config.json", {"model_type": "mamba"}),
        ("sharded", "config.json", {"quantization_config": {"bits": 4}}),
        ("sharded", "config.json", {"architectures": ["GPT2ForQuestionAnswering"]}),
        ("sharded", "config.json", {"activation_function": "mish"}),
        ("adapter", "adapter_config.json", {"use_dora": True}),
        ("resnet", "config.json", {"hidden_act": "gelu"}),
        ("resnet", "config.json", {"architecture": "vit_base_patch16_224", "model_type": None}),
    ],
    ids=str,
)
def test_an_unsupported_model_is_refused_before_its_weights(hub, kind, file, change):
    hub.files[kind][file] = json.dumps(json.loads(hub.files[kind][file]) | change).encode()
    with pytest.raises(CheckpointError, match=f"`{next(iter(change))}` is"):
        locate(f"org/{kind}", checkpoint_type)
    assert {name for method, name in hub.requests if method == "GET"} <= {"", "config.json", file}


@pytest.mark.slow
def test_timms_config_as_transformers_saves_it_is_no_language_model(hub):
    config = {"model_type": "timm_wrapper", "architecture": "resnet18", "pretrained_cfg": {}}
    hub.files["resnet"]["config.json"] = json.dumps(config).encode()
    assert "model.safetensors" in contents(locate("org/resnet", checkpoint_type))


@pytest.mark.slow
def test_a_config_cannot_make_the_check_endless(hub):
    hub.files["sharded"]["config.json"] = b'{"model_type": "gpt2", "n_layer": 2000000000}'
    with pytest.raises(CheckpointError, match="too large"):
        locate("org/sharded", checkpoint_type)


@pytest.mark.slow
def test_any_model_lends_its_tokenizer_without_its_weights(hub):
    hub.files["sharded"]["config.json"] = b'{"model_type": "mamba"}'
    folder = locate("org/sharded", None)
    assert contents(folder).keys() == {n for n in hub.files["sharded"] if "safetensors" not in n}
    hub.requests = []
    assert (locate("org/sharded", None), hub.requests) == (folder, [])


@pytest.mark.slow
def test_merged_weights_beside_an_adapter_need_no_base(hub):
    hub.files["old-layout"]["adapter_config.json"] = b'{"base_model_name_or_path": "/gone"}'
    assert len(DecoderCheckpoint.open(locate("org/old-layout", checkpoint_type)).spec.layers) == 2


def test_a_commit_is_served_by_its_hash_and_a_wrong_revision_is_named(hub, tmp_path):
    commit = hub.heads["org/resnet"]
    newer = update(hub, tmp_path / "newer", "resnet")
    assert contents(locate(f"org/resnet@{commit}", checkpoint_type)) == hub.files["resnet"]
    assert contents(locate("org/resnet", checkpoint_type)) == newer
    for revision in ("v9", "../../elsewhere"):
        with pytest.raises(CheckpointError, match=revision):
            locate(f"org/resnet@{revision}", checkpoint_type)

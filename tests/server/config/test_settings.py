import pytest

from pipit_server.config.settings import DEFAULT_MODELS, SettingsError, load_settings

CONFIG = """
port = 1
grpc-port = 2
threads = 3
max_waiting = 5

[models.small]
source = "weights"
dtype = "float32"
max_waiting = 6
temperature = 0.5

[models.other]
source = "org/model@v1"
"""


def load(tmp_path, text=CONFIG, models=(), flags=None, environment=None, encoding="utf-8"):
    (tmp_path / "weights").mkdir(exist_ok=True)
    (tmp_path / "pipit.toml").write_text(text, encoding)
    flags = {"config": tmp_path / "pipit.toml"} | (flags or {})
    return load_settings(models, flags, environment or {})


def test_defaults():
    settings = load_settings([], {}, {"PIPIT_PORT": "tcp://10.0.0.1:8000"})
    assert (settings.host, settings.port, settings.grpc_port) == ("127.0.0.1", 8000, 50051)
    assert tuple(model.source for model in settings.models) == DEFAULT_MODELS


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    environment = {"PIPIT_PORT": "10", "PIPIT_GRPC_PORT": "20", "PIPIT_DTYPE": "bfloat16"}
    settings = load(tmp_path, flags={"port": "100"}, environment=environment)
    assert (settings.port, settings.grpc_port, settings.threads) == (100, 20, 3)
    assert settings.models[0].dtype == "bfloat16"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_sets_one_model(tmp_path, encoding):
    small, other = load(tmp_path, encoding=encoding).models
    assert (small.source, small.dtype, small.max_waiting) == (f"{tmp_path}/weights", "float32", 6)
    assert small.sampling.model_dump(exclude_unset=True) == {"temperature": 0.5}
    assert (other.source, other.dtype, other.max_waiting) == ("org/model@v1", "auto", 5)


def test_names(tmp_path):
    models = load(tmp_path, models=["a/b@v2", "mine=a/b", "./some/folder/", "other"]).models
    assert [(model.name, model.source) for model in models] == [
        ("b", "a/b@v2"),
        ("mine", "a/b"),
        ("folder", "./some/folder/"),
        ("other", "org/model@v1"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": ["a/gpt2", "b/gpt2"]}, "two models are named gpt2"),
        ({"models": ["a b=c"]}, "NAME=MODEL"),
        ({"flags": {"max_running": "0"}}, "--max-running must be greater than or equal to 1.*'0'"),
        ({"environment": {"PIPIT_DTYPE": "half"}}, "PIPIT_DTYPE must be 'auto'.*'half'"),
        ({"text": "prot = 1"}, "unknown key `prot`"),
        ({"text": "port = \n"}, "not valid TOML.*line 1"),
        ({"text": "[models.a]\nsource = 'x'\ntop_p = 2"}, r"\[models.a\] `top_p`"),
        ({"text": "[models.a]\ndtype = 'float32'"}, r"\[models.a\] needs a `source`"),
        ({"text": "[models.a]\nsource = ''"}, r"pipit.toml: \[models.a\] needs a `source`"),
        ({"text": "[models.'a b']\nsource = 'x'"}, "pipit.toml: the name 'a b' must be"),
        ({"flags": {"host": ""}}, "--host must have at least 1 character"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    with pytest.raises(SettingsError, match=message):
        load(tmp_path, **arguments)

"""A damaged checkpoint or table is read, or is refused with the error that is meant for it."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.inputs.errors import InputError
from pipit_server.kinds import checkpoint_type
from tests.operations.fuzzing import damaged, examples, mutated
from tests.support.tables import encode, read_csv
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

_CLASSIFIERS = Path(__file__).parents[1] / "model/classifiers/data/version-1"
_ROPES = {
    "llama": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "qwen3": {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0},
}


@pytest.fixture(params=["gpt2", "llama", "qwen3", "mlp", "cnn"])
def folder(request, tmp_path):
    if request.param in ("mlp", "cnn"):
        return shutil.copytree(_CLASSIFIERS / request.param, tmp_path / "model")
    save_tiny_model(tmp_path, request.param)
    if rope := _ROPES.get(request.param):
        config = json.loads((tmp_path / "config.json").read_text())
        config["rope_parameters"] |= rope | {"factor": 2.0, "original_max_position_embeddings": 64}
        (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def opens(folder):
    try:
        checkpoint_type(folder).open(folder)
    except CheckpointError as error:
        assert str(folder) in str(error)
        return False
    return True


def test_configs(folder):
    assert opens(folder)
    verdicts = set()

    @settings(max_examples=examples(80))
    @given(mutated(json.loads((folder / "config.json").read_text())))
    def read(config):
        (folder / "config.json").write_text(json.dumps(config))
        verdicts.add(opens(folder))

    read()
    assert False in verdicts


def test_the_header_of_the_weights(tmp_path):
    folder = shutil.copytree(_CLASSIFIERS / "mlp", tmp_path / "model")
    data = (folder / "model.safetensors").read_bytes()
    end, verdicts = 8 + struct.unpack_from("<Q", data)[0], set()
    headers = mutated(json.loads(data[8:end])).map(lambda header: json.dumps(header).encode())

    @settings(max_examples=examples(100))
    @given(headers.map(lambda h: struct.pack("<Q", len(h)) + h) | damaged(data[:end]))
    def read(header):
        (folder / "model.safetensors").write_bytes(header + data[end:])
        verdicts.add(opens(folder))

    read()
    assert False in verdicts


def test_tables():
    table = ClassifierCheckpoint.open(_CLASSIFIERS / "mlp").input
    row = [getattr(column, "categories", ["1.5"])[0] for column in table.columns]
    text = "".join(",".join(map(str, cells)) + "\n" for cells in (table.names, row, row))
    files = [text.encode(), text.replace(",", ";").replace(".", ",").encode("utf-16")]
    assert [len(read_csv(table, file)) for file in files] == [2, 2]
    rows = [row, dict(zip(table.names, row, strict=True))]

    @settings(max_examples=examples(400))
    @given(st.sampled_from(files).flatmap(damaged) | mutated(rows))
    def read(data):
        try:
            values = read_csv(table, data) if isinstance(data, bytes) else encode(table, data)
        except InputError:
            return
        assert values.shape[1:] == table.shape
        assert np.isfinite(values).all()

    read()


@pytest.mark.parametrize("folder", ["qwen3"], indirect=True)
@pytest.mark.parametrize("key", ["factor", "beta_fast"])
def test_a_number_too_small_to_divide_by(folder, key):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"][key] = 1e-320
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=f"`{key}` is 1e-320"):
        DecoderCheckpoint.open(folder)

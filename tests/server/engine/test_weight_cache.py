"""Packed weights on disk: a second load packs nothing, and no state of the cache changes a bit."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save

from pipit_model.checkpoint import tensors
from pipit_model.checkpoint.parts import Part
from pipit_model.kernels.cpu.backend import CpuKernels
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.weight_cache import folder, matrices
from pipit_server import Encoder
from pipit_server.cli.main import main
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import save_tiny_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(matrices, "WORTH_KEEPING_SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its vocabulary is large enough for a short head."""
    save_tiny_model(saved := tmp_path_factory.mktemp("original"), "llama", vocab_size=4100)
    return saved


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def load(monkeypatch):
    """Gives a model's reply, and whether any of its matrices had to be read."""
    shapes, read = [], Part.read
    monkeypatch.setattr(Part, "read", lambda part: shapes.append(part.shape) or read(part))

    def load(model, dtype="int4", **options):
        shapes.clear()
        engine = open_engine(model, dtype=dtype, threads=1, **options)
        reply = run(engine, Request(0, [5, 6, 7], 6, SamplingParams(seed=1, logprobs=2)))[0]
        return reply, any(len(shape) == 2 for shape in shapes)

    return load


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_second_load_packs_nothing_and_gives_the_same_bits(cache, model, load, dtype):
    expected, _ = load(model, dtype, no_weight_cache=True)
    assert not cache.exists()
    assert load(model, dtype) == (expected, True)
    assert load(model, dtype, context_length=20) == (expected, False)
    assert load(model, dtype, no_weight_cache=True) == (expected, True)
    [entry] = cache.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, entry)] == [0o700, 0o600]


def test_an_encoder_is_kept_too(cache, tmp_path, monkeypatch):
    save_tiny_encoder(tmp_path / "encoder", "bert")
    packed, pack = [], CpuKernels.pack
    monkeypatch.setattr(CpuKernels, "pack", lambda *given: packed.append(1) or pack(*given))

    def embed(**flags):
        packed.clear()
        model = Encoder(tmp_path / "encoder", dtype="int8", threads=1, **flags)
        return model.embed("a pipit").vectors.tolist(), len(packed)

    expected, all_matrices = embed(no_weight_cache=True)
    assert not cache.exists()
    assert embed() == (expected, all_matrices)
    vectors, fewer = embed(context_length=9)  # the self-check packs some at every start
    assert (vectors, fewer < all_matrices) == (expected, True)


def test_a_model_that_packs_quickly_is_not_kept(cache, model, load, monkeypatch):
    monkeypatch.setattr(matrices, "WORTH_KEEPING_SECONDS", 1000)
    load(model)
    assert not cache.exists()


def retrain(model):
    """In place, and with the file's size and time of modification as they were."""
    path = model / "model.safetensors"
    before, negated = path.stat(), {name: -values for name, values in load_file(path).items()}
    path.write_bytes(save(negated, {"format": "pt"}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_changed_weights_replace_their_entry(cache, model, load):
    old, _ = load(model)
    retrain(model)
    new, _ = load(model, no_weight_cache=True)
    assert new != old
    assert [load(model), load(model)] == [(new, True), (new, False)]
    assert len(list(cache.iterdir())) == 1


def test_weights_that_change_while_they_are_packed_are_not_kept(cache, model):
    kernels = open_engine(model, no_weight_cache=True).runner.decoder.kernels
    with matrices.cached_packing(kernels, [model / "model.safetensors"], "a model", 1):
        retrain(model)
    assert not cache.exists()


def test_other_code_packs_anew(cache, model, load, monkeypatch, tmp_path):
    expected, _ = load(model)
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr("pipit_model.__file__", str(package / "__init__.py"))
    for changed in ("packing.py", "_native.so"):
        (package / changed).write_text("edited")
        assert [load(model), load(model)] == [(expected, True)] * 2  # until the process restarts
        monkeypatch.setattr(matrices, "_IMPORTED_CODE", matrices._code_digest())
        assert [load(model), load(model)] == [(expected, True), (expected, False)]


def test_a_damaged_entry_is_packed_and_written_again(cache, model, load):
    expected, _ = load(model)
    [entry] = cache.iterdir()
    whole = entry.read_bytes()
    places = whole.index(b"\n") + 1, whole.index(b"pickle") + 22, len(whole) // 2, len(whole) - 1
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places)
    for damaged in (b"", whole[:200], whole[: len(whole) // 2], *flipped):
        entry.write_bytes(damaged)
        assert load(model) == (expected, True)
    assert load(model) == (expected, False)


def test_another_user_s_entry_is_not_believed(cache, model, load, monkeypatch):
    expected, _ = load(model)
    monkeypatch.setattr("os.geteuid", lambda: os.getuid() + 1)
    assert load(model) == (expected, True)


@pytest.mark.parametrize(
    "trouble", ["no folder", "no home", "nearly full", "fills up", "too large", "typo"]
)
def test_a_cache_that_cannot_be_written_is_done_without(
    cache, model, load, monkeypatch, caplog, trouble
):
    expected, _ = load(model, no_weight_cache=True)
    if trouble == "no folder":
        monkeypatch.setenv("PIPIT_CACHE_DIR", str(model / "config.json/cache"))
    elif trouble == "no home":
        monkeypatch.chdir(model)
        monkeypatch.setenv("PIPIT_CACHE_DIR", "~no-such-user/cache")
    elif trouble == "nearly full":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    elif trouble == "fills up":
        monkeypatch.setattr("os.fdopen", lambda *_: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    else:
        monkeypatch.setenv("PIPIT_CACHE_GIB", "lots" if trouble == "typo" else "0.00001")
    with caplog.at_level("INFO"):
        assert load(model) == (expected, True)
    assert "are not kept" in caplog.text
    assert not [*cache.glob("*"), *model.glob("~*")]


def test_loads_at_the_same_time_leave_one_whole_entry(cache, model, load):
    expected, _ = load(model, no_weight_cache=True)
    with ThreadPoolExecutor(3) as pool:
        assert [reply for reply, _ in pool.map(load, [model] * 3)] == [expected] * 3
    assert (load(model), len(list(cache.iterdir()))) == ((expected, False), 1)


def test_the_least_recently_used_goes_first(cache, model, load, monkeypatch, tmp_path):
    second, third = (shutil.copytree(model, tmp_path / name) for name in ("other", "third"))
    load(model)
    monkeypatch.setenv("PIPIT_CACHE_GIB", f"{2.5 * folder.entries()[0].size / 2**30:.9f}")
    (abandoned := cache / f"{'0' * 32}.abc.partial").write_text("its writer was killed")
    os.utime(abandoned, (0, 0))
    assert [load(each)[1] for each in (second, model, third)] == [True, False, True]
    assert [load(each)[1] for each in (model, third, second)] == [False, False, True]
    assert len(list(cache.iterdir())) == 2


def test_a_large_file_is_hashed_once_for_all_starts(cache, model, monkeypatch):
    files, hashed, hash_file = [model / "model.safetensors"], [], tensors._hash_file
    monkeypatch.setattr(tensors, "SLOW_TO_HASH_BYTES", 0)
    monkeypatch.setattr(tensors, "_hash_file", lambda path: hashed.append(path) or hash_file(path))

    def start(remembers=True):
        monkeypatch.setattr(tensors, "_known_hashes", {})
        return tensors.fingerprint(files, remembers=remembers)

    version = start(remembers=False)
    assert not cache.exists()
    assert (start(), start(), len(hashed)) == (version, version, 2)
    retrain(model)
    assert start() == start(remembers=False) != version


def test_the_command_lists_and_clears_only_its_own_files(cache, model, load, capsys):
    assert main(["cache"]) == 0
    assert "holds 0 B of at most 16.0 GiB" in capsys.readouterr().out
    load(model)
    (cache / "notes.weights").touch()
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == [str(model), "int4"]
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in cache.iterdir()] == ["notes.weights"]

"""Small random models of every family and kind, loaded as the worker loads them."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check.engine_checks import require_own_kernels
from benchmarks.gpu_check.models import import_transformers
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.inputs.texts import Texts
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.batch.messages import BatchRecipe, BatchRequest
from pipit_server.engine.decoder.messages import DecoderRecipe, Request
from pipit_server.engine.limits import EngineOptions
from pipit_server.kinds import kind_of, open_checkpoint
from pipit_server.supervisor.worker_process import WorkerProcess
from pipit_server.worker import messages
from tests.support.engines import Outputs, open_engine, run
from tests.support.families import save_family
from tests.support.tiny_models import TINY_VOCAB, reference_logprobs, save_tiny_model

_PROMPT = [(7 * n) % TINY_VOCAB for n in range(60)]
_SCORED = SamplingParams(temperature=0, logprobs=0)
_SMALL = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT = _SMALL | {"intermediate_size": 96, "vocab_size": TINY_VOCAB, "pad_token_id": 1}
_EMBEDDING_GEMMA = {
    "use_bidirectional_attention": True,
    "sliding_window": 20,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "layer_types": ["sliding_attention", "full_attention"],
}
TOLERANCE = {"float32": 2e-3, "float16": 5e-2, "bfloat16": 3e-1, "int16": 5e-2, "int8": 3e-1}


def check_family(case: str, dtype: str, device: str, root: Path) -> str:
    import_transformers()
    model = save_family(folder := root / f"{case}, {dtype}", case)
    engine = open_engine(folder, device=device, dtype=dtype, max_running=2, step_tokens=32)
    require_own_kernels(engine.runner.decoder.kernels.name, device)
    return _compare(run(engine, Request(0, _PROMPT, 20, _SCORED))[0], model, dtype)


def check_adapter(device: str, root: Path) -> str:
    from tests.support.producers import save_adapter

    import_transformers()
    save_tiny_model(base := root / "base", "llama")
    model = save_adapter(root / "adapter", base, target_modules="all-linear")
    engine = open_engine(root / "adapter", device=device, dtype="float16", max_running=2)
    assert engine.runner.decoder.adapters, "it was merged into its base"
    requests = [Request(n, _PROMPT, 20, _SCORED, model=n) for n in (0, 1)]  # 1 is the base
    alone = {r.id: run(engine, replace(r, caller="alone"))[r.id] for r in requests}
    assert run(engine, *requests) == alone, "the adapter and its base change each other's bits"
    return _compare(alone[0], model, "float16")


def check_recurrent_state(device: str, root: Path) -> str:
    """A crowd that resumes from snapshots and decodes together."""
    import_transformers()
    model = save_family(folder := root / "recurrent", "qwen3.5")
    engine = open_engine(folder, device=device, dtype="float32", max_running=4)
    require_own_kernels(engine.runner.decoder.kernels.name, device)
    requests = [Request(n, _PROMPT, 20, SamplingParams(seed=n, logprobs=0)) for n in range(6)]
    outputs = run(engine, *requests)
    assert all(outputs[n].cached_tokens for n in range(1, 6)), "no snapshot was used"
    return [_compare(output, model, "float32") for output in outputs.values()][-1]


def check_experts(case: str, device: str, root: Path) -> str:
    """In float32, since a narrower type may tip a close choice between two experts."""
    import_transformers()
    model = save_family(folder := root / case, case)
    engine = open_engine(folder, device=device, dtype="float32", max_running=4, step_tokens=32)
    require_own_kernels(engine.runner.decoder.kernels.name, device)
    requests = [Request(n, _PROMPT, 8, SamplingParams(seed=n, logprobs=0)) for n in range(3)]
    alone = {r.id: run(engine, replace(r, caller="alone"))[r.id] for r in requests}
    assert run(engine, *requests) == alone, "the streams change each other's bits"
    return _compare(alone[0], model, "float32")


def check_four_bits(device: str, root: Path) -> str:
    save_tiny_model(root / "int4", "llama")
    try:
        open_engine(root / "int4", device=device, dtype="int4")
    except DeviceError as error:
        return f"refused: {error}"
    assert device == "cpu", "a GPU must refuse them"
    return "served"


def _compare(output: Any, model: Any, dtype: str) -> str:
    tokens = output.token_ids
    table = reference_logprobs(model, _PROMPT + tokens[:-1])[-len(tokens) :]
    chosen = torch.tensor([entry.chosen for entry in output.logprobs])
    return _within((chosen - table[range(len(tokens)), tokens]).abs().max(), dtype)


def _within(error: Any, dtype: str) -> str:
    assert error <= TOLERANCE[dtype], f"it is off by {float(error):.3g}"
    return f"within {float(error):.2g}"


def check_one_pass(name: str, dtype: str, device: str, root: Path) -> str:
    recipe, items, expected = _one_pass_case(name, dtype, device, root / f"{name}, {dtype}")
    engine, facts = resolve_name(kind_of(root / f"{name}, {dtype}").engine)(recipe)
    if recipe.step_tokens:
        require_own_kernels(facts.kernels, device)

    def outputs_for(batch: Any) -> Any:
        engine.add(BatchRequest(0, batch))
        while not ((reports := engine.step()) and reports[0].results):
            pass
        return reports[0].results[0][1]

    outputs = outputs_for(items)
    verdict = _within(np.abs(outputs - expected).max() / np.abs(expected).max(), dtype)
    if not facts.deterministic:
        return verdict
    alone = np.concatenate([outputs_for(items[at : at + 1]) for at in range(len(items))])
    assert np.array_equal(alone, outputs), "an item gets other bits alone than in a batch"
    return f"{verdict}, and the same bits alone"


@torch.no_grad()
def _one_pass_case(name: str, dtype: str, device: str, folder: Path) -> tuple[Any, Any, Any]:
    """The recipe, some items, and the outputs of the model's own library."""
    torch.manual_seed(0)
    if name in ("mlp", "cnn", "resnet", "vit"):
        shape = (8,) if name == "mlp" else (3, 32, 32)
        items = torch.randn(3, *shape)
        outputs = save_classifier(name, folder)(items)
        expected, inputs = getattr(outputs, "logits", outputs), items.numpy()
    else:
        expected, inputs = _save_text_model(*name.split(), folder)
    _, checkpoint = open_checkpoint(str(folder))
    if name in ("mlp", "cnn", "resnet"):
        return BatchRecipe(checkpoint, device, dtype, None, 1), inputs, expected.numpy()
    recipe = BatchRecipe(checkpoint, device, dtype, None, 1, False, 256)
    return recipe, inputs, expected.numpy()


def save_classifier(name: str, folder: Path) -> Any:
    from pipit_model import export_classifier
    from tests.support.ordinary_cnn import Ordinary

    if name == "mlp":
        module = torch.nn.Sequential(torch.nn.Linear(8, 9), torch.nn.GELU(), torch.nn.Linear(9, 3))
        export_classifier(module, folder, labels="abc")
        return module
    if name == "cnn":
        export_classifier(
            module := Ordinary().eval(), folder, labels="abc", image_shape=(3, 32, 32)
        )
        return module
    library = import_transformers()
    sizes = _SMALL | {"image_size": 32, "intermediate_size": 96}
    if name == "resnet":
        sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]}
    config = library.AutoConfig.for_model(name, num_labels=5, **sizes)
    model = library.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model


def _save_text_model(family: str, task: str, folder: Path) -> tuple[torch.Tensor, Texts]:
    library = import_transformers()
    sizes = _TEXT | {"num_labels": 1 if task == "reranker" else 3, "max_position_embeddings": 130}
    sizes |= {"num_key_value_heads": 1} if family == "llama" else {"initializer_range": 0.1}
    sizes |= _EMBEDDING_GEMMA if family == "gemma3_text" else {}
    heads = {"embedding": "", "entities": "ForTokenClassification"}
    kind = getattr(library, "AutoModel" + heads.get(task, "ForSequenceClassification"))
    model = kind.from_config(library.AutoConfig.for_model(family, **sizes)).eval()
    model.save_pretrained(folder)
    texts = [torch.randint(5, TINY_VOCAB, (1, length)) for length in (3, 100, 17)]
    outputs = [model(ids) for ids in texts]
    rows = [out.logits if task != "embedding" else out.last_hidden_state.mean(1) for out in outputs]
    ids = torch.cat(texts, 1).int().numpy()
    lengths = np.array([ids.shape[1] for ids in texts], np.int32)
    expected = torch.cat([row.flatten(0, -2) for row in rows])
    # A decoder's head reads the last token that is not padding, which the reader points it to.
    unpooled = lengths - 1 if family == "llama" else 0 * lengths
    return expected, Texts(np.vstack([ids, 0 * ids]), lengths, unpooled)


def check_worker(device: str, root: Path) -> str:
    """A decoder and a classifier in the worker's own process, as the front end drives it."""
    import_transformers()
    model = save_tiny_model(root / "served", "llama")
    classifier, rows, expected = _one_pass_case("mlp", "float32", device, root / "served mlp")
    options = EngineOptions(device, "float16", 1, max_running=2)
    checkpoint = DecoderCheckpoint.open(root / "served")
    recipes = DecoderRecipe(checkpoint, options, "", TINY_VOCAB, b"", frozenset(), None), classifier
    kinds = map(kind_of, (root / "served", root / "served mlp"))
    loads = list(map(messages.Load, (0, 1), kinds, recipes))
    requests = Request(0, _PROMPT, 20, _SCORED), BatchRequest(1, rows)
    outputs, logits = asyncio.run(_through_worker(loads, requests, device))
    _within(np.abs(logits - expected).max(), "float32")
    return _compare(outputs[0], model, "float16")


async def _through_worker(loads: Any, requests: Any, device: str) -> tuple[Outputs, Any]:
    worker, events = await WorkerProcess.start(device, 1, "text"), asyncio.Queue[Any]()
    worker.on_event = events.put_nowait
    ending = asyncio.create_task(worker.wait())
    ending.add_done_callback(lambda _: events.put_nowait("the worker ended"))
    outputs, logits = Outputs(), None
    try:
        for load in loads:
            worker.send(load)
            event = await events.get()
            assert isinstance(event, messages.Loaded) and event.facts.device == device, event
        for handle, request in enumerate(requests):
            worker.send(messages.AddRequest(handle, request))
        while logits is None or not outputs[0].finish:
            event = await events.get()
            assert isinstance(event, messages.Stepped), event
            if event.model == 0:
                outputs.record(event.report)
            elif event.report.results:
                logits = event.report.results[0][1]
    finally:
        await worker.kill()
    return outputs, logits

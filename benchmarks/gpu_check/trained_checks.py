"""A small GPT, trained here on the bytes of the docs. Random weights have flat logits, which
forgive more than a trained model's do."""

import time
from pathlib import Path

import torch

from benchmarks.gpu_check.engine_checks import require_own_kernels
from benchmarks.gpu_check.kind_checks import TOLERANCE
from benchmarks.gpu_check.models import import_transformers
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.tiny_models import reference_logprobs

_DOCS = Path(__file__).parents[2] / "docs"
_MOST_SECONDS = 60
_MOST_LOSS = 4  # nats a byte, of which an untrained model needs 5.5
_PROMPT_TOKENS, _NEW_TOKENS, _PROMPTS = 24, 40, 8
_CONTEXT = _PROMPT_TOKENS + _NEW_TOKENS


def _corpus() -> torch.Tensor:
    text = b"".join(page.read_bytes() for page in sorted(_DOCS.glob("*.md")))
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def train(device: str, root: Path) -> str:
    layers, width, batch, steps = (4, 256, 64, 3000) if device == "cuda" else (1, 32, 4, 60)
    library, corpus = import_transformers(), _corpus().to(device)
    torch.manual_seed(0)
    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 32, "n_positions": _CONTEXT}
    config = library.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    model = library.GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.25 / width)
    windows, deadline = corpus.unfold(0, _CONTEXT, 1), time.monotonic() + _MOST_SECONDS
    for _ in range(steps):
        ids = windows[torch.randint(len(windows), (batch,), device=device)]
        loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if time.monotonic() > deadline:
            break
    assert loss.item() < _MOST_LOSS, f"it has not learnt: the loss is {loss.item():.2f}"
    model.save_pretrained(root / "trained")
    return f"a loss of {loss.item():.2f} nats a byte"


def against_torch(dtype: str, device: str, root: Path) -> str:
    """Torch scores the engine's greedy tokens. Each must be its own choice, or as good as tied."""
    model = import_transformers().GPT2LMHeadModel.from_pretrained(root / "trained").to(device)
    engine = open_engine(root / "trained", device=device, dtype=dtype, max_running=_PROMPTS)
    require_own_kernels(engine.runner.decoder.kernels.name, device)
    prompts = [part[:_PROMPT_TOKENS].tolist() for part in _corpus().chunk(_PROMPTS)]
    greedy = SamplingParams(temperature=0, logprobs=0)
    outputs = run(engine, *(Request(n, ids, _NEW_TOKENS, greedy) for n, ids in enumerate(prompts)))
    errors, shortfalls = [], []
    for number, prompt in enumerate(prompts):
        tokens = outputs[number].token_ids
        table = reference_logprobs(model, prompt + tokens[:-1])[-_NEW_TOKENS:]  # [tokens, vocab]
        expected = table[range(_NEW_TOKENS), tokens]
        errors.append(expected - torch.tensor([x.chosen for x in outputs[number].logprobs]))
        shortfalls.append(table.amax(dim=1) - expected)
    error, shortfall = float(torch.cat(errors).abs().max()), torch.stack(shortfalls)
    assert error <= TOLERANCE[dtype], f"a logprob is off by {error:.3g}"
    assert shortfall.max() <= 2 * TOLERANCE[dtype], f"a token trails by {shortfall.max():.3g}"
    same = int((shortfall == 0).all(dim=1).sum())
    return f"{same} of {_PROMPTS} greedy replies are the same, and logprobs within {error:.2g}"

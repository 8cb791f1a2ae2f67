"""Random weights of real shapes, and engines over them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import tokenizers
import torch
from torch import Tensor

from benchmarks.gpu_check.subjects import Subject
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.devices import choose_device
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.torch_selection import torch_kernels
from pipit_server.bench.passages import PASSAGES
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.device_queue import Action, CudaQueue
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.graphs import GraphRunner
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.padding import attend_without_padding


def import_transformers() -> Any:
    import transformers  # slow, and most lanes do without it

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def save_random_model(subject: Subject) -> str:
    library = import_transformers()
    config = library.AutoConfig.for_model(subject.family, **dict(subject.config))
    torch.manual_seed(0)
    with torch.device(subject.device):
        model = library.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # or a skipped bias or scale would not show
            parameter.data += torch.randn_like(parameter) * 0.05
    model.to(getattr(torch, subject.dtype)).save_pretrained(subject.folder)
    _save_tokenizer(subject, config.vocab_size)
    return f"{DecoderCheckpoint.open(subject.folder).parameters:,} parameters"


def _save_tokenizer(subject: Subject, size: int) -> None:
    """It reads a text byte by byte. The other ids spell made-up words."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += (f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}w{n}" for n in range(size - len(pieces)))
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(subject.folder / "tokenizer.json"))


def save_random_encoder(subject: Subject) -> str:
    library, words = import_transformers(), tokenizers.BertWordPieceTokenizer()
    words.train_from_iterator(PASSAGES, min_frequency=1, show_progress=False)
    tokenizer = library.BertTokenizer(vocab=words.get_vocab(), model_max_length=256)
    layers, width = (6, 384) if subject.on_gpu else (1, 32)
    config = library.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 32,
        intermediate_size=4 * width,
    )
    torch.manual_seed(0)
    for part in (tokenizer, model := library.BertModel(config)):
        part.save_pretrained(subject.encoder_folder)
    return f"{model.num_parameters():,} parameters"


def load_in_transformers(subject: Subject, dtype: str) -> Any:
    loader = import_transformers().AutoModelForCausalLM
    return (
        loader.from_pretrained(subject.folder, dtype=getattr(torch, dtype))
        .to(subject.device)
        .eval()
    )


def new_kernels(subject: Subject, variant: str) -> Kernels[Any]:
    """`variant` is default, cuBLAS or torch. No self-check can hide them."""
    device, weights = choose_device(subject.device), FORMATS[subject.dtype]
    if variant == "torch":
        return torch_kernels(device, weights)
    if not subject.on_gpu:  # the interpreter is too slow for whole engines
        kernels: Any = CpuOnTorch(weights, threads=1)
        kernels.attention = partial(attend_without_padding, kernels.attention)
        return kernels
    from benchmarks.gpu_check.cublas import CublasKernels
    from pipit_model.kernels.cuda.backend import CudaKernels

    backend = CublasKernels if variant == "cuBLAS" else CudaKernels
    return backend(device, weights)


@cache
def load_decoder(subject: Subject, variant: str) -> Decoder[Any]:
    checkpoint = DecoderCheckpoint.open(subject.folder)
    return Decoder(checkpoint.spec, checkpoint.layout, new_kernels(subject, variant))


class _HostQueue:
    """For the CPU mode, where all work is done at once."""

    def host_buffer(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int32)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def capture(self, work: Action) -> Action:
        return work


class _UncapturedQueue(CudaQueue):
    def capture(self, work: Action) -> Action:
        return work


def new_engine(
    decoder: Decoder[Any], limits: EngineLimits, *, graphs: bool = True, overlap: bool = True
) -> Engine:
    """Without `graphs`, the same padded steps are launched kernel by kernel."""
    if decoder.kernels.replay is None:
        return Engine(Runner(decoder, limits, decoder.spec.vocab_size), limits)
    device = decoder.kernels.device
    queue: Any = _HostQueue()
    if device.type == "cuda":
        queue = CudaQueue(device) if graphs else _UncapturedQueue(device)
    runner = GraphRunner(decoder, limits, decoder.spec.vocab_size, queue)
    assert runner.has_graphs, "a capture failed"
    return Engine(runner, limits, overlap=overlap)

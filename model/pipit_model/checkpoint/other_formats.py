"""Files of weights that Pipit does not read, each with what to do instead."""

from pathlib import Path

from pipit_model.checkpoint.errors import CheckpointError

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def pickle_error(file: object) -> CheckpointError:
    return CheckpointError(
        f"{file} holds pickled weights, which can run code when loaded, so Pipit reads safetensors "
        "only. For a model from transformers, use its `save_pretrained`. For any other, load the "
        "state dict (nanoGPT's ckpt.pt has it under 'model', and config.json's content under "
        "'model_args'), and run `safetensors.torch.save_file({name: tensor.contiguous().clone() "
        "for name, tensor in state.items()}, 'model.safetensors')`"
    )


def gguf_error(source: object) -> CheckpointError:
    return CheckpointError(
        f"{source} is in GGUF, llama.cpp's format, which Pipit does not read. Give the original "
        "model that it was made from, and add `--dtype int4` or `--dtype int8` to quantise it"
    )


def refuse_other_formats(*files: Path) -> None:
    for file in files:
        if file.suffix.lower() == ".gguf":
            raise gguf_error(file)
        if file.suffix in _PICKLES and file.name != "training_args.bin":
            raise pickle_error(file)

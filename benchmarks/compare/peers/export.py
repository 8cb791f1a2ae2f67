"""Converts one checkpoint for one peer: `export FORMAT MODEL TARGET`."""

import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def export(file_format: str, model: str, target: Path) -> None:
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    checkpoint = Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*"))
    peer, _, precision = file_format.partition("-")
    if peer == "gguf":
        from benchmarks.compare.peers.gguf_export import export_gguf

        export_gguf(checkpoint, target, precision)
    elif peer == "openvino":
        _export_openvino(checkpoint, target, precision)
    elif peer == "ctranslate2":
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(checkpoint)).convert(str(target), quantization=precision)
        shutil.copyfile(checkpoint / "tokenizer.json", target / "tokenizer.json")
    elif peer == "transformers":
        shutil.copytree(checkpoint, target)
    else:
        raise ValueError(f"unknown format {file_format!r}")


def _export_openvino(checkpoint: Path, target: Path, precision: str) -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    options = ["--task", "text-generation-with-past", "--weight-format", precision]
    subprocess.run([*command, "--model", str(checkpoint), *options, str(target)], check=True)


if __name__ == "__main__":
    export(sys.argv[1], sys.argv[2], Path(sys.argv[3]))

"""Where the peers and their model files are, and the commands that start each contender."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare.contenders import MODELS, Contender
from benchmarks.compare.machine import usable_cores
from pipit_server.bench.errors import BenchError


def child_environment() -> dict[str, str]:
    """Pipit's own variables are dropped, so that its defaults are what is measured."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PIPIT_")}
    return kept | {
        "PIPIT_CACHE_DIR": os.environ.get("PIPIT_CACHE_DIR", ""),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "CI": "true",  # OpenVINO then sends no telemetry
    }


@dataclass(frozen=True)
class Installation:
    models: Path
    peer_python: str | None
    llama_server: str | None = None
    ik_llama_server: str | None = None

    def model_files(self, contender: Contender) -> Path:
        return self.models / f"{contender.model}.{contender.file_format}"

    def prepare(self, contender: Contender) -> None:
        target = self.model_files(contender)
        if contender.file_format is None or target.exists():
            return
        print(f"writing {target}", flush=True)
        python = _program(self.peer_python, "--peer-python", contender)
        # Under another name until it is whole, so that an interrupted export is done again.
        unfinished = self.models / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        export = [python, "-m", "benchmarks.compare.peers.export"]
        model, written = MODELS[contender.model], str(unfinished / target.name)
        commands = [[*export, contender.file_format, model, written]]
        if contender.precision == "4-bit":  # by llama.cpp's own tool, as published files are
            server = Path(_program(self.llama_server, "--llama-server", contender))
            floats, kind = f"{written}.f16", contender.file_format.removeprefix("gguf-")
            quantise = [str(server.with_name("llama-quantize")), floats, written, kind]
            commands = [[*export, "gguf-f16", model, floats], quantise]
        if any(subprocess.run(command, env=child_environment()).returncode for command in commands):
            raise BenchError(f"the export for {contender.name} failed; its output is above")
        (unfinished / target.name).rename(target)
        shutil.rmtree(unfinished)

    def command(self, contender: Contender, flags: str) -> list[str]:
        """A flag like NAME=VALUE sets a variable. A server's command still needs its --port."""
        words = shlex.split(flags)
        variables = [word for word in words if re.match(r"[A-Z][A-Z0-9_]*=", word)]
        options = [word for word in words if word not in variables]
        return ["env", *variables, *self._base_command(contender), *options]

    def _base_command(self, contender: Contender) -> list[str]:
        if contender.engine == "pipit":
            script = Path(sysconfig.get_path("scripts")) / "pipit"
            serve = [sys.executable, str(script), "serve", MODELS[contender.model]]
            return [*serve, "--host", "127.0.0.1", "--grpc-port", "0"]
        files = self.model_files(contender)
        if not files.exists():
            raise BenchError(f"{contender.name} needs {files}; run the prepare step first")
        threads = ["--threads", str(usable_cores())]
        if contender.engine == "llama.cpp":
            server = _program(self.llama_server, "--llama-server", contender)
            return [server, "--model", str(files), "--host", "127.0.0.1", "--offline", *threads]
        if contender.engine == "ik_llama.cpp":
            server = _program(self.ik_llama_server, "--ik-llama-server", contender)
            return [server, "--model", str(files), "--host", "127.0.0.1", *threads]
        python = _program(self.peer_python, "--peer-python", contender)
        worker = "benchmarks.compare.peers.worker"
        return [python, "-m", worker, contender.engine, str(files), *threads]


def _program(given: str | None, flag: str, contender: Contender) -> str:
    if given is None:
        raise BenchError(f"{contender.name} needs {flag}")
    if shutil.which(given) is None:
        raise BenchError(f"{flag} {given} is not a program that can be run")
    return given

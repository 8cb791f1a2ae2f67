"""The process that owns the device and every model on it."""

import gc
import logging
import os
import pickle
import queue
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Protocol

import torch

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.kernels.selection import DeviceError
from pipit_server.engine.grammars.gate import GrammarGate
from pipit_server.engine.grammars.processes import Launcher
from pipit_server.engine.limits import PoolTooLargeError
from pipit_server.engine.loading import load_engine
from pipit_server.engine.messages import (
    HEADER,
    Abort,
    Add,
    AddFailed,
    ClassifierRecipe,
    Command,
    Event,
    Load,
    Loaded,
    LoadFailed,
    Ping,
    Pong,
    Recipe,
    Stepped,
    Unload,
    frame,
)
from pipit_server.logs import trace_without_message

logger = logging.getLogger(__name__)


class Steppable(Protocol):
    """What the worker needs of an engine."""

    @property
    def has_work(self) -> bool: ...
    def add(self, request: Any) -> None: ...
    def abort(self, request_id: int) -> None: ...
    def step(self) -> Any: ...


@dataclass
class _Hosted:
    engine: Steppable
    seconds: float = 0  # spent in its steps; the model that has had least goes next
    is_due: bool = False  # it has work, or its gauges have changed


class _Built(NamedTuple):
    model: int
    engine: Steppable
    facts: Any


class _Nudge(NamedTuple):
    """Another thread has prepared work for this model."""

    model: int


_Message = Command | _Built | LoadFailed | _Nudge


class Worker:
    """One thread reads commands, one loads each model, and only the main one steps and sends."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._models: dict[int, _Hosted] = {}
        self._clock = 0.0
        self._loading = threading.Lock()  # one at a time, so that each sees what memory is left

    def run(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()
        while True:
            while not self._inbox.empty() or not any(m.is_due for m in self._models.values()):
                self._handle(self._inbox.get())
            _, model = min((m.seconds, model) for model, m in self._models.items() if m.is_due)
            self._step(model)

    def _step(self, model: int) -> None:
        hosted, start = self._models[model], time.perf_counter()
        report = hosted.engine.step()
        self._clock = hosted.seconds
        hosted.seconds += time.perf_counter() - start
        hosted.is_due = hosted.engine.has_work
        self._send(Stepped(model, report))

    def _handle(self, message: _Message) -> None:
        match message:
            case Add(model, request):
                self._add(model, request)
            case Abort(model, request_id) if model in self._models:
                self._wake(model).abort(request_id)
            case _Nudge(model) if model in self._models:
                self._wake(model)
            case Ping():
                self._send(Pong())
            case Unload(model) if model in self._models:
                del self._models[model]
                gc.collect()
                torch.cuda.empty_cache()  # so that the next model sees the memory as free
            case Load():
                threading.Thread(target=self._load, args=(message,), daemon=True).start()
            case _Built(model, engine, facts):
                self._models[model] = _Hosted(engine)
                self._send(Loaded(model, facts))
            case LoadFailed():
                self._send(message)

    def _add(self, model: int, request: Any) -> None:
        try:
            self._wake(model).add(request)
        except Exception as error:  # the engine has not changed, so no other request suffers
            logger.error("The engine refused a request:\n%s", trace_without_message(error))
            self._send(AddFailed(request.id))

    def _wake(self, model: int) -> Steppable:
        hosted = self._models[model]
        hosted.seconds = max(hosted.seconds, self._clock)  # idling earns no credit
        hosted.is_due = True
        return hosted.engine

    def _load(self, command: Load) -> None:
        try:
            with self._loading:
                engine, facts = self._build(*command)
        except (CheckpointError, DeviceError, PoolTooLargeError) as error:
            self._inbox.put(LoadFailed(command.model, str(error)))
        except Exception as error:
            logger.exception("Loading a model failed")
            self._inbox.put(LoadFailed(command.model, f"{type(error).__name__}: {error}"))
        else:
            self._inbox.put(_Built(command.model, engine, facts))

    def _build(self, model: int, recipe: Recipe) -> tuple[Steppable, Any]:
        if isinstance(recipe, ClassifierRecipe):
            # Late, so that a server without classifiers starts sooner.
            from pipit_server.engine.classifier_engine import load_classifier_engine

            return load_classifier_engine(recipe)
        engine, facts = load_engine(
            recipe.checkpoint, recipe.options, drawable=recipe.drawable, version=recipe.version
        )
        launcher = Launcher(lambda: recipe.pickled_tokenizer, recipe.eos_token_ids)
        return GrammarGate(engine, launcher, lambda: self._inbox.put(_Nudge(model))), facts

    def _read(self) -> None:
        """Ends the process when it ends, even in the middle of a step."""
        status = 0  # the front end is gone
        try:
            with self._link.makefile("rb") as stream:
                while True:
                    [size] = HEADER.unpack(_read_exactly(stream, HEADER.size))
                    for command in pickle.loads(_read_exactly(stream, size)):
                        self._inbox.put(command)
        except ConnectionError:
            pass
        except BaseException as error:
            status = 1
            logger.error("The engine could not read a command:\n%s", trace_without_message(error))
        finally:
            os._exit(status)

    def _send(self, event: Event) -> None:
        try:
            self._link.sendall(frame(event))
        except ConnectionError:
            os._exit(0)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError
    return data

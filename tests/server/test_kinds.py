"""The table of kinds, and a whole new kind that is nothing but one more entry of it."""

import json
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import pytest

from pipit_server import kinds
from pipit_server.cli.main import main
from pipit_server.config.settings import load_settings
from pipit_server.engine.facts import Facts
from pipit_server.metrics import Metrics
from pipit_server.service.loader import open_model
from pipit_server.service.served_model import ServedModel
from pipit_server.supervisor.dispatch import Dispatch
from pipit_server.worker.loop import Worker


@dataclass
class MultiplierCheckpoint:
    files: tuple[Path, ...]
    factor: int
    parameters = 1

    @staticmethod
    def recognises(folder):
        return (folder / "factor.json").exists()

    @classmethod
    def open(cls, folder):
        return cls((folder / "factor.json",), json.loads((folder / "factor.json").read_text()))

    def summary(self):
        return [f"multiplies by {self.factor}"]


class Recipe(NamedTuple):
    checkpoint: MultiplierCheckpoint
    shared_as = None


@dataclass
class Ticket:
    id: int
    value: int

    def engine_request(self):
        return Ticket(self.id, self.value)


class ServedMultiplier(ServedModel):
    noun, example = "a multiplier", "/multiply -d 2"

    def recipe(self, device, threads):
        return Recipe(self.checkpoint)

    def multiply(self, value):
        self._dispatch.submit(self.handle, ticket := Ticket(self._dispatch.new_id(), value))
        return ticket

    def on_report(self, report):
        for ticket_id, product in report:
            self._dispatch.ticket(ticket_id).value = product


class Engine:
    def __init__(self, factor):
        self.factor, self.has_work = factor, []

    def join(self, model, recipe):
        self.model = model

    def add(self, request):
        self.has_work.append(request)

    def step(self):
        requests, self.has_work = self.has_work, []
        return {self.model: [(request.id, request.value * self.factor) for request in requests]}


def load(recipe, wake):
    return Engine(recipe.checkpoint.factor), Facts("cpu", "int", max_running=3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    parts = ("MultiplierCheckpoint", "ServedMultiplier", "load")
    kind = kinds.Kind(*(f"{__name__}:{part}" for part in parts))
    monkeypatch.setattr(kinds, "KINDS", (kind, *kinds.KINDS))
    (tmp_path / "factor.json").write_text("7")
    return tmp_path


def test_one_entry_is_enough_for_the_service_and_the_worker(folder):
    worker = Worker()
    dispatch, [settings] = Dispatch(worker), load_settings([f"seven={folder}"], {}, {}).models
    model, command = open_model(settings, "cpu", 1, dispatch, metrics := Metrics())
    model.attach(worker.load(command))
    ticket = model.multiply(6)
    for event in worker.turn():
        dispatch.deliver(event)
    assert ticket.value == 42
    assert model.describe().items() >= {"name": "seven", "max_running": 3}.items()
    assert metrics.registry.get_sample_value("pipit_requests_waiting", {"model": "seven"}) == 0


def test_and_for_the_commands(folder, capsys):
    assert main(["inspect", str(folder)]) == 0
    assert "multiplies by 7" in capsys.readouterr().out


@pytest.mark.parametrize("kind", kinds.KINDS, ids=lambda kind: kind.served.partition(":")[2])
def test_every_entry_names_what_exists(kind):
    checkpoint, served, engine = map(resolve_name, kind[:3])
    assert not kind.classifier or hasattr(resolve_name(kind.classifier), "describe")
    assert {"recognises", "screen", "fetch_side_files", "open", "summary"} <= {*dir(checkpoint)}
    assert issubclass(served, ServedModel) and not served.__abstractmethods__
    assert callable(engine)

"""An engine whose sequences are supplied with masks from their grammars' processes."""

import logging
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Finish, Grammar, Request, StepReport, Update
from pipit_server.engine.grammars.processes import GrammarLauncher, GrammarProcess
from pipit_server.engine.grammars.protocol import Answer, Failure, Progress, Question
from pipit_server.logs import trace_without_message

logger = logging.getLogger(__name__)

# Limits for each caller. Past them its next grammar waits, and other callers' grammars do not.
_COMPILING_AT_ONCE = 4
_COMPILED_BYTES = 256 << 20
# A step waits for masks for this share of the last step's time, then goes on without the late ones.
_WAITING_SHARE, _LEAST_WAIT_SECONDS = 0.25, 0.002


class _Masks:
    """One sequence's constraint."""

    def __init__(self, request: Request) -> None:
        self.request, self.is_in_engine = request, False
        self.forced: list[int] = []
        self.ahead: list[bytes] = []  # `Outlook.masks`
        self.reply = array("i", request.output_ids[request.free_tokens :])  # quick to pickle

    @property
    def is_ready(self) -> bool:
        return bool(self.ahead)

    def fill_masks(self, masks: NDArray[np.int32]) -> None:
        for row, mask in zip(masks, self.ahead, strict=False):
            row[:] = np.frombuffer(mask, np.int32, len(row))

    def advance(self, token: int) -> None:
        self.reply.append(token)
        was_foreseen = self.forced[:1] == [token]
        self.forced, self.ahead = (self.forced[1:], self.ahead[1:]) if was_foreseen else ([], [])


class _Group:
    """The sequences of one caller that have the same grammar, and so share a process."""

    def __init__(self, caller: str, grammar: Grammar, launcher: GrammarLauncher) -> None:
        self.caller, self.grammar, self.launcher = caller, grammar, launcher
        self.members: dict[int, _Masks] = {}  # oldest first
        self.process: GrammarProcess | None = None
        self.answer: Future[Answer] | None = None


class ConstrainedEngine:
    def __init__(
        self, engine: Engine, launchers: Mapping[int, GrammarLauncher], wake: Callable[[], None]
    ) -> None:
        """`launchers` is by model. Another thread calls `wake` when there is a reason to step."""
        self._engine, self._launchers, self._wake = engine, launchers, wake
        self._groups: list[_Group] = []  # oldest first
        self._group_of: dict[int, _Group] = {}  # by request
        self._expected: list[Future[Answer]] = []  # masks for the next step
        self._expected_by = 0.0
        self._is_stalled = False

    @property
    def has_work(self) -> bool:
        """False while all that is left waits for a grammar's process."""
        return not self._is_stalled and bool(self._groups or self._engine.has_work)

    def add(self, request: Request) -> None:
        self._is_stalled = False
        if (grammar := request.grammar) is None:
            self._engine.add(request)
            return
        groups = [group for group in self._groups if group.caller == request.caller]
        # While a group waits for a process, new members must not keep the others alive for ever.
        joinable = [group for group in groups if not group.process] or groups
        wanted = grammar, self._launchers[request.model]
        group = next((each for each in joinable if (each.grammar, each.launcher) == wanted), None)
        if group is None:
            self._groups.append(group := _Group(request.caller, *wanted))
        self._group_of[request.id] = group
        group.members[request.id] = _Masks(request)

    def abort(self, request_id: int) -> None:
        self._engine.abort(request_id)
        if (group := self._group_of.pop(request_id, None)) is None:
            return
        del group.members[request_id]
        if not group.members:
            self._groups.remove(group)
            if group.process:
                group.process.close()

    def step(self) -> StepReport:
        if not self._groups:
            self._is_stalled = False
            return self._engine.step()
        wait(self._expected, max(self._expected_by - time.monotonic(), 0))
        ended = [update for group in self._groups.copy() for update in self._take_answer(group)]
        self._ask()
        start = time.monotonic()
        report = self._engine.step()
        for update in report.updates:
            if update.finish:
                self.abort(update.request_id)
        self._expected, now = self._ask(), time.monotonic()
        self._expected_by = now + max(_WAITING_SHARE * (now - start), _LEAST_WAIT_SECONDS)
        self._is_stalled = not report.batch_size and any(group.answer for group in self._groups)
        report.updates.extend(ended)
        return report

    def _ask(self) -> list[Future[Answer]]:
        """Asks for the masks that are wanted. Returns the answers that need no compiling first."""
        most, soon = self._engine.limits.max_running, []
        callers = defaultdict[str, list[_Group]](list)
        for group in self._groups:
            callers[group.caller].append(group)
        for groups in callers.values():
            for group in self._with_processes(groups, share=-(-most // len(callers))):
                if group.answer or not group.process:
                    continue
                question: Question = {
                    request_id: None if masks.is_ready else self._progress(masks)
                    for request_id, masks in islice(group.members.items(), most)
                }
                if any(reply is not None for reply in question.values()):
                    is_compiled = group.process.compiled_bytes is not None
                    group.answer = group.process.ask(question)
                    group.answer.add_done_callback(lambda _: self._wake())
                    soon += [group.answer] * is_compiled
        return soon

    def _progress(self, masks: _Masks) -> Progress:
        return Progress(masks.reply, self._engine.guesses_for(masks.request.id))

    def _with_processes(self, groups: list[_Group], share: int) -> list[_Group]:
        """Starts as many processes as one caller may have, and returns the groups that have one."""
        started = [group for group in groups if group.process]
        sizes = [group.process.compiled_bytes for group in started if group.process]
        if sum(filter(None, sizes)) < _COMPILED_BYTES:
            room = max(min(_COMPILING_AT_ONCE - sizes.count(None), share - len(started)), 0)
            for group in islice((group for group in groups if not group.process), room):
                group.process = GrammarProcess(group.launcher, group.grammar)
                started.append(group)
        return started

    def _take_answer(self, group: _Group) -> list[Update]:
        """Returns the last updates of the sequences that have ended outside the engine."""
        if not (group.answer and group.answer.done()):
            return []
        answered, group.answer = group.answer, None
        error = answered.exception()
        answer = Failure("error", trace_without_message(error)) if error else answered.result()
        if isinstance(answer, Failure):
            return self._end(list(group.members.values()), *answer)
        ended = []
        for request_id, outlook in answer.items():
            if (masks := group.members.get(request_id)) is None:
                continue  # it was aborted meanwhile
            if isinstance(outlook, Failure):
                ended += self._end([masks], *outlook)
                continue
            masks.forced, masks.ahead = outlook
            if not masks.is_in_engine:
                ended += self._enter(masks)
        return ended

    def _enter(self, masks: _Masks) -> list[Update]:
        if masks.request.only_checks:
            return self._end([masks], "stop")
        try:
            self._engine.add(masks.request, masks)
        except Exception as error:  # the engine has not changed, so no other request suffers
            return self._end([masks], "error", trace_without_message(error))
        masks.is_in_engine = True
        return []

    def _end(self, members: list[_Masks], finish: Finish, reason: str = "") -> list[Update]:
        if finish == "error":
            logger.error("A grammar's process failed: %s", reason)
            reason = "the engine failed on this request's grammar; the log says where"
        for masks in members:
            self.abort(masks.request.id)
        return [Update(m.request.id, m.request.model, [], [], [], finish, reason) for m in members]

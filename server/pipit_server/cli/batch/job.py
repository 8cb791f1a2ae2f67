"""Keeps the engine full from a file of any length, and writes the replies in order."""

import argparse
import asyncio
import contextlib
import sys
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from tqdm import tqdm

from pipit_server.cli import CommandError, remote
from pipit_server.cli.batch import files
from pipit_server.cli.batch.lines import answer_line
from pipit_server.config.settings import Settings
from pipit_server.piecewise.json_text import encode_json
from pipit_server.service.service import Service

# How far the work may run ahead of the first line that is not answered yet.
_AHEAD_LINES, _AHEAD_BYTES = 4096, 64 << 20
_SHOWN_ERRORS = 3

Answer = tuple[int, bytes, str | None]  # a line's number, its reply, and the error in that


async def answer_file(args: argparse.Namespace, settings: Settings) -> int:
    service = Service(settings)
    try:
        files.check_paths(args.requests, args.out, args.overwrite)
        await service.supervisor.start()
        await service.catalogue.load_all()
        return await _write_replies(args, service)
    except OSError as error:
        raise CommandError(f"{error.filename or args.out}: {error.strerror}") from None
    except UnicodeError as error:
        raise CommandError(f"{args.requests} is not text: {error}") from None
    finally:
        await service.supervisor.stop()


async def _write_replies(args: argparse.Namespace, service: Service) -> int:
    [model], failed = service.catalogue.models, 0
    run: dict[str, Any] = {"model": [model.name, model.version], "seed": args.seed}
    described = "dtype", "context_length", "tool_syntax", "truncate"
    run |= {name: model.describe().get(name) for name in described}
    run |= model.settings.model_dump(include={"tokenizer", "chat_template"})
    total = sum(1 for _ in files.read_lines(args.requests))
    with files.open_output(args.requests, args.out, run, args.overwrite) as (file, done):
        if done:
            print(f"Going on after {done:,} of {total:,} lines", file=sys.stderr)
        lines = islice(files.read_lines(args.requests), done, None)
        answer = partial(answer_line, service, args.seed)
        replies = _in_order(lines, answer, 2 * model.facts.max_running)
        with tqdm(total=total, initial=done, unit="line", disable=args.no_progress or None) as bar:
            async with contextlib.aclosing(replies):
                async for number, reply, error in replies:
                    file.write(reply)
                    file.flush()
                    bar.update()
                    if error and (failed := failed + 1) <= _SHOWN_ERRORS:
                        bar.write(remote.one_line(f"line {number}: {error}"), sys.stderr)
    print(f"Wrote {args.out}. Lines: {total:,}. Errors in this run: {failed:,}.", file=sys.stderr)
    return int(failed == total > 0)


async def _in_order(
    lines: Iterator[files.Line], answer: Callable[[files.Line], Awaitable[Any]], at_once: int
) -> AsyncGenerator[Answer, None]:
    tasks = deque[asyncio.Task[Answer]]()
    progressed, running, held = asyncio.Event(), 0, 0

    async def run(line: files.Line) -> Answer:
        nonlocal running, held
        try:
            reply = await answer(line)
            data = encode_json(reply).encode() + b"\n"
            held += len(data) - len(line.text)
            return line.number, data, reply["error"]["message"] if reply.get("error") else None
        finally:
            running -= 1
            progressed.set()

    try:
        while True:
            has_room = running < at_once and len(tasks) < _AHEAD_LINES and held < _AHEAD_BYTES
            if tasks and tasks[0].done():
                held -= len((done := tasks.popleft().result())[1])
                yield done
            elif has_room and (line := next(lines, None)):
                running, held = running + 1, held + len(line.text)
                tasks.append(asyncio.create_task(run(line)))
            elif tasks:
                progressed.clear()
                await progressed.wait()
            else:
                return
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

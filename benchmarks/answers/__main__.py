"""Prints how many answers a chat model gets right, for each way of asking."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.answers.extractions import EXTRACTIONS
from benchmarks.answers.questions import CHOICES, QUESTIONS
from benchmarks.answers.scoring import leaves, right_values
from pipit_client import Completion
from pipit_server import LanguageModel

_JSON_TOKENS, _ANSWER_TOKENS = 100, 32


class Case(NamedTuple):
    message: str
    options: dict[str, Any]
    count_right: Callable[[Completion], int]
    out_of: int = 1


def _extractions(*, names_keys: bool, held_by: str | None) -> Iterator[Case]:
    for text, schema, right in EXTRACTIONS:
        keys = ", ".join(dict.fromkeys([*right, *(key for key, _ in leaves(right))]))
        order = f"Extract the data as JSON{f' with the keys {keys}' * names_keys}: {text}"
        options: dict[str, Any] = {"max_tokens": _JSON_TOKENS, "temperature": 0}
        if held_by == "schema":
            options["json_schema"] = schema
        elif held_by == "tool":
            tool = {"name": "save", "description": "Saves the data.", "parameters": schema}
            options |= {"tools": [{"function": tool}], "tool_choice": "required"}
        count = partial(_count_values, right, by_key=names_keys or held_by is not None)
        yield Case(order, options, count, len(list(leaves(right))))


def _count_values(right: Any, reply: Completion, *, by_key: bool) -> int:
    text = reply.tool_calls[0].arguments if reply.tool_calls else reply.text
    return right_values(text, right, by_key=by_key)


def _choices() -> Iterator[Case]:
    for question, texts_of in CHOICES.items():
        options = {"allowed_texts": list(texts_of), "temperature": 0}
        for right, texts in texts_of.items():
            for text in texts:
                yield Case(f"{text}\n{question}", options, partial(_mentions, right))


def _questions() -> Iterator[Case]:
    for question, right in QUESTIONS.items():
        yield Case(question, {"max_tokens": _ANSWER_TOKENS}, partial(_mentions, right))


def _mentions(pattern: str, reply: Completion) -> int:
    return int(bool(re.search(rf"\b({pattern})\b", reply.text, re.IGNORECASE)))


TASKS: dict[str, Callable[[], Iterator[Case]]] = {
    "free": partial(_extractions, names_keys=False, held_by=None),
    "schema": partial(_extractions, names_keys=False, held_by="schema"),
    "keys-free": partial(_extractions, names_keys=True, held_by=None),
    "keys-schema": partial(_extractions, names_keys=True, held_by="schema"),
    "tool": partial(_extractions, names_keys=False, held_by="tool"),
    "choices": _choices,
    "questions": _questions,
}


def answer(
    model: LanguageModel, cases: list[Case], sampling: dict[str, Any]
) -> list[tuple[Case, Completion]]:
    chats = [[{"role": "user", "content": case.message}] for case in cases]
    options: Any = [case.options | sampling | {"seed": at} for at, case in enumerate(cases)]
    return list(zip(cases, model.generate(chats, per_prompt=options, progress=False), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.answers", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--sampling", nargs="+", type=json.loads, default=[{}], help="fields to send, as JSON")
    add("--seeds", type=int, default=5, help="how many times to ask each of the questions")
    add("--dtype", default="auto")
    add("--threads", type=int)
    add("--show", action="store_true", help="print each reply that is not wholly right")
    args = parser.parse_args()
    model = LanguageModel(args.model, dtype=args.dtype, threads=args.threads)
    for task in args.tasks:
        cases = list(TASKS[task]()) * (args.seeds if task == "questions" else 1)
        for sampling in args.sampling:
            answered = answer(model, cases, sampling)
            for case, reply in answered:
                if args.show and case.count_right(reply) < case.out_of:
                    print(f"  {case.message!r} -> {reply.tool_calls or reply.text!r}")
            right = sum(case.count_right(reply) for case, reply in answered)
            cut = sum(reply.finish_reason == "length" for _, reply in answered)
            print(
                f"{task:12} {right:3} of {sum(case.out_of for case in cases)} right; "
                f"{cut} of {len(cases)} replies cut  {json.dumps(sampling) if sampling else ''}",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""The named workloads, and the requests that a seed draws from each.

Every request but a chat ignores the end-of-text token, so that every server does the same work.
What a model writes after the end of its turn would be unlike real replies.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice

from pipit_server.bench.passages import PASSAGES, to_continue, to_repeat
from pipit_server.bench.tasks import TASKS

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
# Pipit's defaults for a chat. Every cut-off is named, because servers have different ones.
CHAT_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0}
# Past the bytes and special tokens, and within the vocabularies of GPT-2 and the Llama family.
_TOKEN_IDS = range(300, 40_000)


@dataclass(frozen=True)
class Chat:
    system: str
    user: str


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class LoadRequest:
    prompt: Prompt
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class RandomIds:
    """Prompts that give speculative decoding nothing to guess from."""

    lengths: tuple[int, int]
    shared_prefix: int = 0

    def draw(self, count: int, rng: random.Random) -> list[Prompt]:
        prefix = rng.choices(_TOKEN_IDS, k=self.shared_prefix)
        return [
            prefix + rng.choices(_TOKEN_IDS, k=rng.randint(*self.lengths)) for _ in range(count)
        ]


@dataclass(frozen=True)
class NaturalText:
    framings: tuple[Callable[[str], str], ...]  # taken in turn

    def draw(self, count: int, rng: random.Random) -> list[Prompt]:
        prompts: list[Prompt] = []
        for index in range(count):
            frame = self.framings[index % len(self.framings)]
            # The number keeps a prefix cache from knowing the passage.
            heading = f"Note {rng.randrange(10**6)}\n\n"
            prompts.append(heading + frame(PASSAGES[index % len(PASSAGES)]))
        return prompts


class TaskChats:
    """The tasks take turns, and no request comes twice until a thousand have."""

    def draw(self, count: int, rng: random.Random) -> list[Prompt]:
        chats: dict[Prompt, None] = {}
        while len(chats) < min(count, 1000):
            task = TASKS[len(chats) % len(TASKS)]
            chats[Chat(task.system, task.request(rng))] = None
        return list(islice(cycle(chats), count))


@dataclass(frozen=True)
class Workload:
    summary: str
    clients: int  # each sends its next request as soon as its last one ends
    requests: int
    prompts: RandomIds | NaturalText | TaskChats
    output: tuple[int, int]
    # Starts once each client has a token. Only the waits that it overlaps are then reported.
    interrupted_by: "Workload | None" = None
    earlier_requests: int = 0  # sent together and not timed, as the server's day so far

    def resized(self, clients: int | None, requests: int | None) -> "Workload":
        """Unless `requests` is given, each client sends as many as before."""
        clients = clients or self.clients
        requests = requests or clients * self.requests // self.clients
        return replace(self, clients=min(clients, requests), requests=requests)

    def draw(self, rng: random.Random) -> list[LoadRequest]:
        """The earlier requests come first."""
        return [
            LoadRequest(prompt, rng.randint(*self.output), seed=rng.randrange(2**31))
            for prompt in self.prompts.draw(self.earlier_requests + self.requests, rng)
        ]


_LONG = Workload("long prompts, short answers", 4, 8, RandomIds((768, 768)), (8, 8))

WORKLOADS = {
    "solo": Workload("one stream", 1, 3, RandomIds((32, 32)), (128, 128)),
    "few": Workload("four streams of mixed lengths", 4, 8, RandomIds((16, 128)), (32, 128)),
    "crowd": Workload("many streams of mixed lengths", 16, 32, RandomIds((16, 128)), (32, 128)),
    "long": _LONG,
    "prefix": Workload(
        "many prompts that share 512 tokens", 16, 32, RandomIds((8, 24), 512), (32, 32)
    ),
    "deep": Workload("one prompt of 6,000 tokens", 1, 1, RandomIds((6000, 6000)), (128, 128)),
    "natural": Workload(
        "one stream of natural text, half of which invites repeating the prompt",
        clients=1,
        requests=6,
        prompts=NaturalText((to_continue, to_repeat)),
        output=(64, 64),
    ),
    "prose": Workload(
        "natural text that invites new text", 1, 6, NaturalText((to_continue,)), (64, 64)
    ),
    "copy": Workload(
        "natural text that invites repeating the prompt", 1, 6, NaturalText((to_repeat,)), (64, 64)
    ),
    "task": Workload(
        "one stream of chats on three repeated tasks, after twenty of each",
        clients=1,
        requests=9,
        prompts=TaskChats(),
        output=(96, 96),
        earlier_requests=20 * len(TASKS),
    ),
    "stall": Workload(
        "the waits of running streams while the prompts of `long` arrive",
        clients=4,
        requests=4,
        prompts=RandomIds((32, 32)),
        output=(128, 128),
        interrupted_by=_LONG,
    ),
}

WARM_UP = LoadRequest(prompt=[400, 500, 600], max_tokens=4, seed=0)


def rng_for(name: str, seed: int) -> random.Random:
    """Each workload has a stream of its own, so none finds another's prompts in a cache."""
    return random.Random(f"{name}/{seed}")

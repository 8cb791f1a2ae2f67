"""One stream's speed on chat and code, on servers that take turns with the same requests."""

import argparse
import time
from collections import Counter

import httpx

from pipit_server.bench.workloads import CHAT_SAMPLING

PROMPTS = {
    "chat": (
        "Explain how vaccines train the immune system.",
        "Plan a three-day trip to Lisbon on a small budget.",
        "Write a polite email that moves a meeting to next week.",
        "Tell a bedtime story about a fox who is afraid of the dark.",
        "What are the advantages and drawbacks of renting a home?",
    ),
    "code": (
        "Write a Python function that merges two sorted lists, with a docstring.",
        "Write a JavaScript function that debounces another function.",
        "Write an SQL query for each customer's latest order, and explain it.",
        "Implement binary search in Rust.",
        "Write a Bash script that backs up a folder to a dated archive.",
    ),
}


def _ask(server: httpx.Client, prompt: str, seed: int, max_tokens: int) -> tuple[str, int, float]:
    """The reply, its tokens, and its seconds, which include reading the prompt."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    start = time.perf_counter()
    response = server.post("/v1/chat/completions", json=body | CHAT_SAMPLING | {"seed": seed})
    seconds, reply = time.perf_counter() - start, response.raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL", help="the first is the baseline")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    servers = {url: httpx.Client(base_url=url, timeout=600) for url in args.urls}
    for server in servers.values():
        _ask(server, "Count to ten.", 0, 8)
    tokens, same = Counter[tuple[str, str]](), Counter[str]()
    seconds = {(url, kind): 0.0 for url in servers for kind in (*PROMPTS, "all")}
    for kind, prompts in PROMPTS.items():
        for seed, prompt in enumerate(prompts):
            replies = {url: _ask(servers[url], prompt, seed, args.max_tokens) for url in servers}
            for url, (text, count, took) in replies.items():
                same[url] += text == replies[args.urls[0]][0]
                for key in ((url, kind), (url, "all")):
                    tokens[key] += count
                    seconds[key] += took
    rates = {key: tokens[key] / took for key, took in seconds.items()}
    for (url, kind), rate in rates.items():
        ratio = rate / rates[args.urls[0], kind]
        replies_alike = f", {same[url]} replies as the baseline's" if kind == "all" else ""
        print(f"{url} {kind:>4}: {rate:5.1f} tokens/s, {ratio:.2f} times{replies_alike}")


if __name__ == "__main__":
    main()

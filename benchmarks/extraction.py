"""The time of an extraction with ten short fields, on servers that take turns."""

import argparse
import statistics
import time

import httpx

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_FIELDS = {
    "first_name": _TEXT,
    "last_name": _TEXT,
    "age": _NUMBER,
    "city": _TEXT,
    "country": _TEXT,
    "job_title": _TEXT,
    "employer": _TEXT,
    "is_married": {"type": "boolean"},
    "children": _NUMBER,
    "hobby": _TEXT,
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_PEOPLE = (
    "Sam Ford, 39, is a baker at Crust in Leeds, England. He is married, has 1 child, and runs.",
    "Anna Berg, 34, is a nurse at Mercy in Oslo, Norway. She is married, has 2 children, and skis.",
    "Tom Hall, 51, a pilot for Delta in Denver, USA, is single, has 1 child, and likes chess.",
    "Maria Costa, 28, teaches at Sol in Porto, Portugal. She is single, childless, and surfs.",
    "Ken Mori, 45, is a chef at Hana in Kyoto, Japan. Married, with 3 children, he enjoys golf.",
    "Eva Klein, 62, a lawyer at Bosch in Bonn, Germany, is married with 4 children. She paints.",
)


def _extract(server: httpx.Client, text: str) -> tuple[float, list[int]]:
    messages = [{"role": "user", "content": f"Extract the data as JSON: {text}"}]
    body = {"messages": messages, "json_schema": _SCHEMA, "temperature": 0, "max_tokens": 200}
    start = time.perf_counter()
    reply = server.post("/generate", json=body).raise_for_status().json()
    return time.perf_counter() - start, reply["token_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.extraction", description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL", help="the first is the baseline")
    servers = {url: httpx.Client(base_url=url, timeout=600) for url in parser.parse_args().urls}
    # The first turn starts the grammars' launcher, and puts the schema in the prefix cache.
    turns = [[_extract(server, text) for server in servers.values()] for text in _PEOPLE][1:]
    for at, url in enumerate(servers):
        seconds = statistics.median(turn[at][0] for turn in turns)
        tokens = statistics.median(len(turn[at][1]) for turn in turns)
        ratios = sorted(turn[at][0] / turn[0][0] for turn in turns)
        print(
            f"{url}: {seconds:.3f} s for {tokens:.0f} tokens, {statistics.median(ratios):.2f} of "
            f"the baseline's time ({ratios[0]:.2f}-{ratios[-1]:.2f}), "
            f"{sum(turn[at][1] == turn[0][1] for turn in turns)} of {len(turns)} replies as its"
        )


if __name__ == "__main__":
    main()

"""Times GPT-2's tokenizer in tiktoken and in `tokenizers`, on the text of Pipit's own manual."""

import timeit
from functools import partial
from pathlib import Path

from pipit_model.checkpoint.source import locate
from pipit_model.text.tokenizer import Tokenizer
from pipit_model.text.tokenizer.backends import LibraryEncoder
from pipit_model.text.tokenizer.definition import read_definition
from pipit_model.text.tokenizer.settings import TokenizerSettings

_LENGTHS = (40, 4_000, 32_000)  # characters
_ROUNDS = 7


def main() -> None:
    folder = locate("openai-community/gpt2", None)
    definition = read_definition(folder, TokenizerSettings.read(folder))
    encoders = Tokenizer(folder).encoder, LibraryEncoder(LibraryEncoder.source_of(definition))
    manual = "".join(page.read_text() for page in sorted(Path("docs").glob("*.md")))
    print("characters  tokens  tiktoken, ms  tokenizers, ms")
    for length in _LENGTHS:
        calls = [partial(encoder.encode, manual[:length], True, True) for encoder in encoders]
        repeats = max(_LENGTHS) // length
        rounds = [[timeit.timeit(call, number=repeats) for call in calls] for _ in range(_ROUNDS)]
        ours, theirs = (1000 * min(times) / repeats for times in zip(*rounds, strict=True))
        print(f"{length:10}  {len(calls[0]()):6}  {ours:12.4f}  {theirs:14.4f}")


if __name__ == "__main__":
    main()

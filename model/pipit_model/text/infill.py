"""Fill in the middle: the prompt that asks a model for the text between a prefix and a suffix."""

from collections.abc import Iterator

from pipit_model.text.chat import Guard
from pipit_model.text.tokenizer import Tokenizer

# The tokens that come before the prefix, the suffix and the reply.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
)
# In training, a middle was followed by padding or by the next file, and not always by EOS.
_ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|filename|>"),
    *("<|repo_name|>", "<|reponame|>"),
)


class InfillPrompter:
    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, str, str]) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        endings = "".join(text for text in (*markers, *_ENDINGS) if text in tokenizer.added)
        self.stop_ids = frozenset(tokenizer.encode(endings, add_special_tokens=False))
        self._tags = tokenizer.tag_pattern(endings)

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "InfillPrompter | None":
        known = (markers for markers in _MARKERS if set(markers) <= set(tokenizer.added))
        return next((cls(tokenizer, markers) for markers in known), None)

    def encode_in_parts(self, prefix: str, suffix: str, add_special: bool) -> Iterator[list[int]]:
        """Many tokenizers do not mark these tokens as special, so all tags are guarded."""
        guard, (opening, between, closing) = Guard(self._tokenizer, self._tags), self._markers
        prefix, suffix = guard.hide(prefix, tags=True), guard.hide(suffix, tags=True)
        yield self._tokenizer.encode("", add_special_tokens=add_special)  # BOS, if it has one
        yield from guard.encode_in_parts(opening + prefix + between + suffix + closing)

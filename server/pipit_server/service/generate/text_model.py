"""A decoder's tokenizer and chat template, with their failures turned into service errors."""

import reprlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

from pipit_model.checkpoint.source import locate
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.text.chat import ChatTemplate
from pipit_model.text.infill import InfillPrompter
from pipit_model.text.tokenizer import TextError, Tokenizer
from pipit_model.text.tools.prompt import ChatPrompter
from pipit_server.config.settings import ModelSettings
from pipit_server.errors import ContextOverflow, InvalidRequest, TooLarge
from pipit_server.service.generate.chat_schema import ChatTurn
from pipit_server.service.generate.conversation import read_chat
from pipit_server.service.generate.schema import TextInput, TokenizeRequest
from pipit_server.validation import too_long

T = TypeVar("T")

MAX_PIECES = 1_000_000
MAX_DECODED_BYTES = 8_000_000  # the longest text that can be tokenized
# Agents send these switches to every model. They tell the templates that read them whether to keep
# the reasoning of earlier turns.
_SENT_UNASKED = {
    *("preserve_thinking", "preserve_reasoning", "keep_past_thinking"),
    *("clear_thinking", "drop_thinking", "truncate_history_thinking"),
}

Check = Callable[[], None]  # is called now and then, and may raise to end the work


class TokenSpans(NamedTuple):
    ids: list[int]
    # Of each token, in characters, if pieces were asked for.
    starts: Sequence[int] = ()
    ends: Sequence[int] = ()


class TextModel:
    def __init__(self, checkpoint: DecoderCheckpoint, settings: ModelSettings) -> None:
        self._name = settings.name
        named = locate(settings.tokenizer, None) if settings.tokenizer else None
        folder = named or checkpoint.locate_tokenizer()
        self.tokenizer = tokenizer = Tokenizer.shared(folder)
        template_file = Path(settings.chat_template) if settings.chat_template else None
        template = ChatTemplate.find(tokenizer, template_file, folder)
        self.prompter = ChatPrompter(template, settings.tool_syntax) if template else None
        self.infill = InfillPrompter.find(tokenizer)
        # A model's vocabulary may be padded beyond its tokenizer, or fall short of it.
        self.vocab_size = min(len(tokenizer), checkpoint.spec.vocab_size)
        # A chat fine-tune often names its end-of-turn token in the tokenizer's files alone.
        usual_eos = "<|endoftext|>" if checkpoint.is_homemade else ""
        named_eos = tokenizer.special.get(tokenizer.named_tokens.get("eos_token", usual_eos), -1)
        eos_ids = checkpoint.eos_token_ids | {named_eos}
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < self.vocab_size)

    def check_ids(self, ids: Collection[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            wrong = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise InvalidRequest(
                f"`{param}` has the token id {reprlib.repr(wrong)}, "
                f"but {self._name}'s ids are 0 to {self.vocab_size - 1}",
                param,
            )

    def encode(
        self,
        prompt: str | list[ChatTurn],
        param: str,
        how: TextInput,
        check: Check,
        context: int | None = None,
        suffix: str | None = None,
    ) -> list[int]:
        """With a `context` length, a text far beyond it is refused before all is tokenized."""
        if not isinstance(prompt, str):
            parts = self._chat_parts(how, check)
        elif suffix is None:
            special = how.parse_special, how.add_special_tokens
            parts = self.tokenizer.encode_in_parts(prompt, *special)
        elif self.infill:
            parts = self.infill.encode_in_parts(prompt, suffix, how.add_special_tokens)
        else:
            lack = "its tokenizer has no tokens for filling in the middle"
            raise InvalidRequest(f"{self._name} cannot take a `suffix`: {lack}", "suffix")
        ids: list[int] = []
        shared: dict[int, int] = {}  # one int object for each id, to save memory
        for part in checked(parts, param, check):
            if context and len(ids) > context:
                cause = f"`{param}` has more tokens than the context of {context}: shorten it"
                raise ContextOverflow(cause, param, context)
            self.check_ids(part, param)
            ids += map(shared.setdefault, part, part) if ids else part
        return ids

    def tokenize(self, request: TokenizeRequest, check: Check = lambda: None) -> TokenSpans:
        """A chat's offsets are into the text that its template wrote."""
        if request.messages is not None:
            ids = self.encode(request.messages, "messages", request, check)
            if not request.pieces:
                return TokenSpans(ids)
            _check_pieces(len(ids))
            offsets = self.lay_out(ids)
            return TokenSpans(ids, offsets[:-1], offsets[1:])
        param = request.name_of("prompt")
        if not request.pieces:
            return TokenSpans(self.encode(request.prompt or "", param, request, check))
        special = request.parse_special, request.add_special_tokens
        parts = self.tokenizer.locate_in_parts(request.prompt or "", *special)
        ids, starts, ends = [], array("i"), array("i")
        for part in checked(parts, param, check):
            _check_pieces(len(ids) + len(part))
            ids += (token for token, _, _ in part)
            starts.extend(start for _, start, _ in part)
            ends.extend(end for _, _, end in part)
        self.check_ids(ids, param)
        return TokenSpans(ids, starts, ends)

    def lay_out(self, ids: list[int]) -> Sequence[int]:
        """Where each token starts in the decoded text, and where the last one ends."""
        lengths = map(len, map(self.tokenizer.incremental().push, ids))
        return array("i", accumulate(lengths, initial=0))

    def detokenize(self, ids: list[int]) -> str:
        self.check_ids(ids, "tokens")
        spellings = self.tokenizer.spellings
        if (size := sum(len(spellings[token]) for token in ids)) > MAX_DECODED_BYTES:
            raise too_long("the text of `tokens`", size, "bytes", MAX_DECODED_BYTES, "tokens")
        return self.tokenizer.decode(ids)

    def _chat_parts(self, request: TextInput, check: Check) -> Iterator[list[int]]:
        if self.prompter is None:
            raise InvalidRequest(
                f"{self._name} has no chat template: send `prompt`, or serve the model with "
                "--chat-template FILE",
                "messages",
            )
        if unknown := request.chat_template_kwargs.keys() - self.prompter.switches - _SENT_UNASKED:
            raise InvalidRequest(
                f"`chat_template_kwargs` has {reprlib.repr(min(unknown))}, which "
                f"{self._name}'s chat template does not read",
                "chat_template_kwargs",
            )
        yield from self.prompter.encode_in_parts(read_chat(request, check))


def checked(parts: Iterable[T], param: str, check: Check) -> Iterator[T]:
    try:
        for part in parts:
            check()
            yield part
    except TextError as error:
        cause = str(error) if param == "messages" else f"`{param}`: {error}"
        raise InvalidRequest(cause, param) from None


def _check_pieces(count: int) -> None:
    if count > MAX_PIECES:
        message = f"the text has more than the limit of {MAX_PIECES:,} tokens for `pieces`"
        raise TooLarge(message, "pieces")

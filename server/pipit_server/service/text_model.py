"""A decoder's tokenizer and chat template, speaking in the service's errors."""

import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.checkpoint.source import locate
from pipit_model.tokenizer import TextError, Tokenizer
from pipit_model.tokenizer.chat import ChatTemplate
from pipit_server.service.errors import InvalidRequest
from pipit_server.service.schema import GenerateRequest, Message, TokenizeRequest
from pipit_server.settings import ModelSettings


class Piece(NamedTuple):
    id: int
    text: str
    start: int  # in characters
    end: int


class Tokenized(NamedTuple):
    ids: list[int]
    pieces: list[Piece] | None


class TextModel:
    def __init__(self, checkpoint: DecoderCheckpoint, settings: ModelSettings) -> None:
        self._name = settings.name
        named = locate(settings.tokenizer, weights=False) if settings.tokenizer else None
        self.tokenizer = tokenizer = Tokenizer(named or checkpoint.tokenizer_folder)
        template_file = Path(settings.chat_template) if settings.chat_template else None
        self.template = ChatTemplate.find(tokenizer, template_file)
        # A model's vocabulary may be padded beyond its tokenizer, or fall short of it.
        self.vocab_size = min(len(tokenizer), checkpoint.spec.vocab_size)
        # A chat fine-tune often names its end-of-turn token in the tokenizer's files alone.
        own_eos = tokenizer.special.get(tokenizer.named_tokens.get("eos_token", ""), -1)
        eos_ids = checkpoint.eos_token_ids | {own_eos}
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < self.vocab_size)

    def check_ids(self, ids: Collection[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            wrong = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise InvalidRequest(
                f"`{param}` has the token id {reprlib.repr(wrong)}, "
                f"but {self._name}'s ids are 0 to {self.vocab_size - 1}",
                param,
            )

    def encode(self, text: str, param: str, how: GenerateRequest | TokenizeRequest) -> list[int]:
        try:
            ids = self.tokenizer.encode(
                text, parse_special=how.parse_special, add_special_tokens=how.add_special_tokens
            )
        except TextError as error:
            raise InvalidRequest(f"`{param}`: {error}", param) from None
        self.check_ids(ids, param)
        return ids

    def encode_chat(self, messages: list[Message], switches: Mapping[str, bool]) -> list[int]:
        if self.template is None:
            raise InvalidRequest(
                f"{self._name} has no chat template: send `prompt`, or serve the model with "
                "--chat-template FILE",
                "messages",
            )
        try:
            ids = self.template.encode([dict(message) for message in messages], switches)
        except TextError as error:
            raise InvalidRequest(str(error), "messages") from None
        self.check_ids(ids, "messages")
        return ids

    def tokenize(self, request: TokenizeRequest) -> Tokenized:
        """A chat's offsets are into the text that its template wrote."""
        if request.messages is not None:
            ids = self.encode_chat(request.messages, request.chat_template_kwargs)
            return Tokenized(ids, self.lay_out(ids) if request.pieces else None)
        text = request.prompt or ""
        ids = self.encode(text, "prompt", request)
        if not request.pieces:
            return Tokenized(ids, None)
        spans = self.tokenizer.spans(
            text, parse_special=request.parse_special, add_special_tokens=request.add_special_tokens
        )
        pieces = zip(ids, spans, strict=True)
        return Tokenized(ids, [Piece(t, self.tokenizer.piece(t), *span) for t, span in pieces])

    def lay_out(self, ids: list[int]) -> list[Piece]:
        """Each token with its place in the decoded text."""
        decoder, pieces, end = self.tokenizer.incremental(), [], 0
        for token in ids:
            start, end = end, end + len(decoder.push(token))
            pieces.append(Piece(token, self.tokenizer.piece(token), start, end))
        return pieces

    def detokenize(self, ids: list[int]) -> str:
        self.check_ids(ids, "tokens")
        return self.tokenizer.decode(ids)

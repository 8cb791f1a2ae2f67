"""Deltas as the choices of OpenAI's replies."""

from collections import Counter
from typing import Any

from pipit_model.kernels.sampling import MAX_LOGPROBS
from pipit_server.piecewise.long_lists import mapped
from pipit_server.service.admission.call import Usage
from pipit_server.service.generate.events import (
    Began,
    Delta,
    Finished,
    PackedLogprobs,
    Reasoning,
    Text,
    Token,
    ToolCall,
)
from pipit_server.service.generate.text_model import TextModel

_LOWEST_LOGPROB = -9999.0

_Entry = tuple[int, int, PackedLogprobs | None]  # a token, its offset and its logprobs


class CompletionChoices:
    def __init__(self, text: TextModel, *, echo: bool, logprobs: bool) -> None:
        self._text, self._echo, self._logprobs = text, echo, logprobs
        self._offsets: Counter[int] = Counter()  # characters so far in each choice

    def __call__(self, delta: Delta) -> dict[str, Any]:
        text, finish_reason = "", None
        entries: list[_Entry] = []
        for event in delta.events:
            match event:
                case Began(ids, logprobs) if self._echo:
                    text = self._text.tokenizer.decode(ids)
                    self._offsets[delta.reply] = len(text)
                    if self._logprobs:  # nothing predicts the first token
                        starts = self._text.lay_out(ids)[:-1]
                        entries += zip(ids, starts, [None, *logprobs], strict=True)
                case Text(own, tokens):
                    text += own
                    for token in tokens if self._logprobs else ():
                        entries.append((token.id, self._offsets[delta.reply], token.logprobs))
                        self._offsets[delta.reply] += len(token.text)
                case Finished():
                    finish_reason = event.finish_reason
        return {
            "index": delta.reply,
            "text": text,
            "logprobs": self._columns(entries) if self._logprobs else None,
            "finish_reason": finish_reason,
        }

    def _columns(self, entries: list[_Entry]) -> dict[str, Any]:
        return {
            "tokens": [self._text.tokenizer.piece(token) for token, _, _ in entries],
            "token_logprobs": [own and max(own.chosen, _LOWEST_LOGPROB) for _, _, own in entries],
            "top_logprobs": mapped(entries, self._by_text, weight=MAX_LOGPROBS),
            "text_offset": [offset for _, offset, _ in entries],
        }

    def _by_text(self, entry: _Entry) -> dict[str, float] | None:
        """The likeliest and the chosen one. Where two ids have one text, the likelier stays."""
        token, _, logprobs = entry
        if logprobs is None:
            return None
        by_text: dict[str, float] = {}
        for rival, logprob in (*logprobs.top, (token, logprobs.chosen)):
            by_text.setdefault(self._text.tokenizer.piece(rival), max(logprob, _LOWEST_LOGPROB))
        return by_text


def chat_choice(text: TextModel, delta: Delta, *, logprobs: bool, stream: bool) -> dict[str, Any]:
    def scored(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": text.tokenizer.piece(token),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(text.tokenizer.spellings[token]),
        }

    def with_rivals(token: Token) -> dict[str, Any]:
        assert token.logprobs
        top = [scored(*rival) for rival in token.logprobs.top]
        return scored(token.id, token.logprobs.chosen) | {"top_logprobs": top}

    message: dict[str, Any] = {}
    choice: dict[str, Any] = {"index": delta.reply, "delta" if stream else "message": message}
    choice |= {"logprobs": None, "finish_reason": None}
    for event in delta.events:
        match event:
            case Began():
                message["role"] = "assistant"
            case Text(content, tokens):
                message["content"] = content
                if logprobs:
                    choice["logprobs"] = {"content": mapped(tokens, with_rivals, MAX_LOGPROBS)}
            case Reasoning(thought):  # clients read one or the other
                message |= {"reasoning": thought, "reasoning_content": thought}
            case ToolCall():
                message.setdefault("tool_calls", []).append(event.fields())
                message["content"] = message["content"] or None
            case Finished():
                choice["finish_reason"] = event.finish_reason
    return choice


def usage(replies: list[Usage], copies: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt = sum(own.prompt_tokens for own in replies[::copies])
    completion = sum(own.completion_tokens for own in replies)
    cached = sum(own.cached_tokens for own in replies[::copies])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }

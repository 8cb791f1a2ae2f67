"""Deltas as the choices of OpenAI's replies."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pipit_model.kernels.sampling import MAX_LOGPROBS
from pipit_server.piecewise.long_lists import mapped
from pipit_server.service.admission.call import ReplyUsage
from pipit_server.service.generate.deltas import PackedLogprobs, ReplyDelta, Token
from pipit_server.service.generate.text_model import TextModel

_LOWEST_LOGPROB = -9999.0

_Entry = tuple[int, int, PackedLogprobs | None]  # a token, its offset and its logprobs


class CompletionChoices:
    def __init__(self, text: TextModel, *, echo: bool, logprobs: bool) -> None:
        self._text, self._echo, self._logprobs = text, echo, logprobs
        self._offsets: Counter[int] = Counter()  # characters so far in each choice

    def __call__(self, delta: ReplyDelta) -> dict[str, Any]:
        text, entries = "", list[_Entry]()
        if delta.began and self._echo:
            ids, logprobs = delta.began
            text = self._text.tokenizer.decode(ids)
            self._offsets[delta.reply] = len(text)
            if self._logprobs:  # nothing predicts the first token
                entries += zip(ids, self._text.lay_out(ids)[:-1], [None, *logprobs], strict=True)
        for token in delta.tokens if self._logprobs else ():
            entries.append((token.id, self._offsets[delta.reply], token.logprobs))
            self._offsets[delta.reply] += len(token.text)
        return {
            "index": delta.reply,
            "text": text + delta.text,
            "logprobs": self._columns(entries) if self._logprobs else None,
            "finish_reason": delta.finished and delta.finished.finish_reason,
        }

    def _columns(self, entries: list[_Entry]) -> dict[str, Any]:
        return {
            "tokens": [self._text.tokenizer.piece(token) for token, _, _ in entries],
            "token_logprobs": [lp and max(lp.chosen, _LOWEST_LOGPROB) for _, _, lp in entries],
            "top_logprobs": mapped(entries, self._by_text, weight=MAX_LOGPROBS),
            "text_offset": [offset for _, offset, _ in entries],
        }

    def _by_text(self, entry: _Entry) -> dict[str, float] | None:
        """The top tokens and the chosen one. Of two ids with one text, the likelier is kept."""
        token, _, logprobs = entry
        if logprobs is None:
            return None
        by_text: dict[str, float] = {}
        for candidate, logprob in (*logprobs.top, (token, logprobs.chosen)):
            by_text.setdefault(self._text.tokenizer.piece(candidate), max(logprob, _LOWEST_LOGPROB))
        return by_text


def chat_logprobs(text: TextModel, delta: ReplyDelta) -> Sequence[Any]:
    def scored(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": text.tokenizer.piece(token),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(text.tokenizer.spellings[token]),
        }

    def with_top(token: Token) -> dict[str, Any]:
        assert token.logprobs
        top = [scored(*candidate) for candidate in token.logprobs.top]
        return scored(token.id, token.logprobs.chosen) | {"top_logprobs": top}

    return mapped(delta.tokens, with_top, MAX_LOGPROBS)


def chat_choice(
    text: TextModel, delta: ReplyDelta, *, logprobs: bool, stream: bool
) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant"} if delta.began else {}
    message["content"] = (delta.text or None) if delta.calls else delta.text
    if delta.reasoning:  # clients read one or the other
        message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
    if delta.calls:
        message["tool_calls"] = [call.fields() for call in delta.calls]
    return {
        "index": delta.reply,
        "delta" if stream else "message": message,
        "logprobs": {"content": chat_logprobs(text, delta)} if logprobs else None,
        "finish_reason": delta.finished and delta.finished.finish_reason,
    }


def usage(replies: list[ReplyUsage], copies: int) -> dict[str, Any]:
    """Counts a prompt's tokens once, however many choices it has."""
    prompt = sum(reply.prompt_tokens for reply in replies[::copies])
    completion = sum(reply.completion_tokens for reply in replies)
    cached = sum(reply.cached_tokens for reply in replies[::copies])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }

"""Deltas as the choices of OpenAI's replies."""

from collections import Counter
from typing import Any

from pipit_model.sampling import MAX_LOGPROBS
from pipit_server.service.generation import Delta, PackedLogprobs, Summary, Token
from pipit_server.service.job import Job
from pipit_server.service.long_lists import mapped
from pipit_server.service.text_model import TextModel

_LOWEST_LOGPROB = -9999.0

_Entry = tuple[int, int, PackedLogprobs | None]  # a token, its offset and its logprobs


class CompletionChoices:
    def __init__(self, text: TextModel, job: Job, *, echo: bool, logprobs: bool) -> None:
        self._text, self._job, self._echo, self._logprobs = text, job, echo, logprobs
        self._offsets: Counter[int] = Counter()  # characters so far in each choice

    def __call__(self, delta: Delta) -> dict[str, Any]:
        text = delta.text
        entries: list[_Entry] = []
        if self._echo and delta.is_first:
            reply = self._job.replies[delta.reply]
            prompt = self._text.tokenizer.decode(reply.prompt_ids)
            text, self._offsets[delta.reply] = prompt + text, len(prompt)
            if self._logprobs:
                starts = self._text.lay_out(reply.prompt_ids)[:-1]
                scores = [None, *reply.prompt_logprobs]  # nothing predicts the first token
                entries = list(zip(reply.prompt_ids, starts, scores, strict=True))
        for token in delta.tokens if self._logprobs else ():
            entries.append((token.id, self._offsets[delta.reply], token.logprobs))
            self._offsets[delta.reply] += len(token.text)
        return {
            "index": delta.reply,
            "text": text,
            "logprobs": self._columns(entries) if self._logprobs else None,
            "finish_reason": delta.summary and delta.summary.finish_reason,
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

    entries = mapped(delta.tokens if logprobs else [], with_rivals, weight=MAX_LOGPROBS)
    role = {"role": "assistant"} if delta.is_first else {}
    return {
        "index": delta.reply,
        "delta" if stream else "message": role | {"content": delta.text},
        "logprobs": {"content": entries} if logprobs else None,
        "finish_reason": delta.summary and delta.summary.finish_reason,
    }


def usage(job: Job, copies: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    summaries: list[Summary] = [reply.summary for reply in job.replies if reply.summary]
    prompt = sum(summary.prompt_tokens for summary in summaries[::copies])
    completion = sum(summary.completion_tokens for summary in summaries)
    cached = sum(summary.cached_tokens for summary in summaries[::copies])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }

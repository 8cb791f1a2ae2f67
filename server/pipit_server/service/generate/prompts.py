"""Checks a request against one model, and turns its prompts into requests for the engine."""

import hashlib
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Grammar, Request
from pipit_server.errors import ContextOverflow, InvalidRequest, TooLarge
from pipit_server.service.admission.call import Call
from pipit_server.service.generate.schema import DEFAULT_MAX_TOKENS, GenerateRequest, grammar_source
from pipit_server.service.generate.text_model import Check, TextModel

MAX_REPLY_LOGPROBS = 5_000_000

_JAVASCRIPT_BITS = 53  # so that any client can send a reported seed back


def engine_requests(
    call: Call,
    request: GenerateRequest,
    text: TextModel,
    model: int,
    context: int,
    new_id: Callable[[], int],
) -> Iterator[tuple[Request, int]]:
    """One for each copy of each prompt, with the number of tokens truncated from that prompt."""
    biases = _biases(request, text) if request.logit_bias else ()
    stop_ids, grammar = _stop_ids(request, text), _grammar(request)
    is_cut = request.truncate or request.keep_last

    scored = 0
    for param, whole in _prompts(text, request, call.check, None if is_cut else context):
        ids, max_tokens = _fit(whole, param, context, request)
        if request.logprobs is not None:
            scored += request.copies * (len(ids) * request.score_prompt + (request.max_tokens or 0))
            _check_logprobs(scored, request.logprobs)
        seed = secrets.randbits(_JAVASCRIPT_BITS) if request.seed is None else request.seed
        prompt_hash = _hash(struct.pack(f"<{len(ids)}i", *ids))
        for copy in range(request.copies):
            sampling = SamplingParams(
                seed=derive_seed(seed, copy),
                temperature=request.temperature,
                top_k=min(max(request.top_k, 0), text.vocab_size),
                top_p=request.top_p,
                min_p=request.min_p,
                repetition_penalty=request.repetition_penalty,
                presence_penalty=request.presence_penalty,
                frequency_penalty=request.frequency_penalty,
                logit_bias=biases,
                logprobs=request.logprobs,
                prompt_hash=prompt_hash,
            )
            fields = new_id(), ids, max(max_tokens, 1), sampling, stop_ids
            built = Request(*fields, [], call.caller, request.score_prompt, grammar, model=model)
            yield built, len(whole) - len(ids)


def _biases(request: GenerateRequest, text: TextModel) -> tuple[tuple[int, float], ...]:
    biases = {int(token): bias for token, bias in request.logit_bias.items()}
    text.check_ids(biases, "logit_bias")
    return tuple(biases.items())


def _stop_ids(request: GenerateRequest, text: TextModel) -> frozenset[int]:
    text.check_ids(request.stop_token_ids, "stop_token_ids")
    endings = frozenset() if request.ignore_eos else text.eos_ids
    if request.suffix is not None and text.infill and not request.ignore_eos:
        endings |= text.infill.stop_ids
    return endings.union(request.stop_token_ids)


def _check_logprobs(tokens: int, top_count: int) -> None:
    if tokens * (top_count + 1) > MAX_REPLY_LOGPROBS:
        raise TooLarge(
            f"the reply would hold more than the limit of {MAX_REPLY_LOGPROBS:,} logprobs: "
            "ask for fewer prompts, tokens or `logprobs`",
            "logprobs",
        )


def _prompts(
    text: TextModel, request: GenerateRequest, check: Check, context: int | None
) -> Iterable[tuple[str, list[int]]]:
    if request.messages is not None:
        yield "messages", text.encode(request.messages, "messages", request, check, context)
        return
    name = request.name_of
    for index, prompt in enumerate(request.prompts or [request.prompt or ""]):
        param = f"{name('prompts')}[{index}]" if request.prompts else name("prompt")
        if not (prompt or request.suffix):
            raise InvalidRequest(f"`{param}` must not be empty", param)
        if isinstance(prompt, str):
            yield param, text.encode(prompt, param, request, check, context, request.suffix)
        elif request.suffix is not None:
            raise InvalidRequest(f"`suffix` needs text in `{param}`, and not token ids", "suffix")
        else:
            text.check_ids(prompt, param)
            yield param, prompt


def _fit(
    ids: list[int], param: str, context: int, request: GenerateRequest
) -> tuple[list[int], int]:
    """The prompt as it will be fed, and the most tokens to generate."""
    if not ids:
        raise InvalidRequest(f"`{param}` has no tokens", param)
    ids = ids[-request.keep_last :] if request.keep_last else ids
    asked = 0 if request.only_score else request.max_tokens
    if request.truncate:
        kept = context - (min(DEFAULT_MAX_TOKENS, context // 2) if asked is None else asked)
        ids = ids[-kept:] if kept > 0 else ids
    room = context - len(ids)
    if asked is None or (asked and request.stops_at_context):
        if room < 1:
            cause = f"`{param}` has {len(ids)} tokens, which fill the context of {context}"
            raise ContextOverflow(f"{cause}: shorten it", param, context)
        # A chat or a structured reply is of no use if it is cut off, so it may fill the context.
        default = None if request.messages or request.has_grammar else request.default_max_tokens
        return ids, min(asked or default or room, room)
    if asked > room:
        limit = request.name_of("max_tokens")
        if asked >= context:  # so no cut of the prompt would help
            most = context - 1 if request.truncate else room
            cause = f"`{limit}` is {asked}, but must fit the context of {context} with `{param}`"
            advice = f"it can be at most {most}" if most > 0 else "shorten both"
            raise ContextOverflow(f"{cause}: {advice}", limit, context, advice="")
        raise ContextOverflow(
            f"`{param}` has {len(ids)} tokens and `{limit}` is {asked}, but together they "
            f"must fit the context of {context}: shorten one",
            limit if room > 0 else param,
            context,
        )
    return ids, asked


def _grammar(request: GenerateRequest) -> Grammar | None:
    for kind in ("regex", "allowed_texts", "json_schema"):
        if (value := getattr(request, kind)) is not None:
            return Grammar(kind, grammar_source(value, request.name_of(kind)))
    return None


def derive_seed(seed: int, copy: int) -> int:
    """Hashes the two. With a sum, the second copy under seed 1 would be the first under seed 2."""
    return _hash(f"{seed}/{copy}".encode()) if copy else seed


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest(), "big") % (1 << _JAVASCRIPT_BITS)

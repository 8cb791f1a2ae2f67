"""Which grammar constrains a chat's reply, and from which token on."""

import hashlib
import json
from collections import deque
from functools import cached_property

from pipit_model.text.tools.arguments import GemmaArguments
from pipit_model.text.tools.reader import Rules
from pipit_server.engine.decoder.messages import Grammar, Request
from pipit_server.engine.grammars.protocol import CallGrammar, Spelling
from pipit_server.errors import InvalidRequest
from pipit_server.service.generate.conversation import schema_of
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.generate.text_model import TextModel

_PROMPT_TAIL = 12  # tokens, among which a template may have opened or closed the reasoning


class Steering:
    """Shared by a request's `n` replies. `first` is the engine's request for the first of them.

    `usable` has the digests of grammars that have compiled lately, which need no check.
    """

    def __init__(
        self, asked: GenerateRequest, first: Request, text: TextModel, usable: deque[bytes]
    ) -> None:
        assert text.prompter
        self._asked, self._tokenizer = asked, text.tokenizer
        self._answer = first.grammar and first.grammar._replace(is_mended=True)
        self.eos_ids, self.usable = text.eos_ids, usable
        self._schemas = {t.function.name: schema_of(t.function) for t in asked.callable_tools}
        if self._schemas and not text.eos_ids:
            raise InvalidRequest("`tools` needs a model that has an EOS token", "tools")
        # A model that was not trained on tools goes on calling until its tokens run out.
        several = asked.parallel_tool_calls
        several = not text.prompter.is_built_in if several is None else several
        self._may_call_several = several and isinstance(asked.tool_choice, str)
        tail = text.tokenizer.decode(first.prompt_ids[-_PROMPT_TAIL:]).rstrip()
        thinking = None if asked.begun else text.prompter.thinking
        thinking = None if thinking and tail.endswith(thinking.closing) else thinking
        self.rules = Rules(
            thinking,
            starts_thinking=thinking is not None and tail.endswith(thinking.opening),
            syntax=text.prompter.syntax if self._schemas else None,
            names=tuple(self._schemas),
            is_constrained=asked.must_call or first.grammar is not None,
            reasoning_budget=asked.reasoning_budget,
            begins_turn=not asked.begun,
            schemas=self._schemas,
            answers_in_json=asked.json_schema is not None,
        )
        self._grammars: dict[str | None, Grammar | None] = {}
        self._caller = first.caller

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps([self._caller, self.grammar(None)]).encode()).digest()

    def grammar(self, lead: str | None) -> Grammar | None:
        """The grammar of all that follows the reasoning, or else of a call that the model opened.

        In that case `lead` is the markup that is still to come before the tool's name.
        """
        if lead not in self._grammars:
            self._grammars[lead] = self._build(lead)
        return self._grammars[lead]

    def _build(self, lead: str | None) -> Grammar | None:
        asked, syntax = self._asked, self.rules.syntax
        if syntax is None:
            return self._answer
        separator = syntax.separator if self._may_call_several else None
        calls = CallGrammar(
            self._schemas,
            self._spell(syntax.opening + syntax.lead if lead is None else lead),
            self._spell(syntax.middle),
            self._spell(syntax.close),
            None if separator is None else self._spell(separator),
            self._spell(syntax.end),
            None if asked.must_call else asked.json_schema,
            [tool.function.name for tool in asked.callable_tools if tool.function.strict],
            syntax.arguments.notation,
            self._spell(GemmaArguments.QUOTE) if syntax.arguments is GemmaArguments else (),
        )
        return Grammar("tools", json.dumps(calls))

    def _spell(self, text: str) -> Spelling:
        parts, special = self._tokenizer.special_pattern.split(text), self._tokenizer.special
        return [special[part] if at % 2 else part for at, part in enumerate(parts) if part]

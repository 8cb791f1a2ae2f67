"""The markup that each family of models puts around its tool calls and its reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipit_model.text.tools.arguments import Arguments, GemmaArguments, JsonArguments, XmlArguments


class Thinking(NamedTuple):
    """The markers around reasoning and, in some families, around the answer that follows it."""

    opening: str
    closing: str
    answer_opening: str = ""
    answer_closing: str = ""


@dataclass(frozen=True)
class Syntax:
    """opening lead NAME middle ARGUMENTS close (separator NAME middle ARGUMENTS close)... end

    A model chooses to write the opening. A grammar holds it to the rest, letter for letter.
    The defaults describe a JSON list of calls.
    """

    name: str
    signs: tuple[str, ...]  # a chat template uses this syntax if it contains all of these
    opening: str
    lead: str = '[{"name": "'
    middle: str = '", "arguments": '
    close: str = "}"
    separator: str | None = ', {"name": "'  # None if a reply has one call at most
    end: str = "]"
    is_marked: bool = True  # False if the opening is plain JSON, which counts only at the start
    hint: str = ""  # what these models sometimes write before a call, in place of the opening
    arguments: type[Arguments] = JsonArguments

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """The text of the calls, each of which is a name and its arguments as JSON."""
        each = (
            name + self.middle + self.arguments.write(text) + self.close for name, text in calls
        )
        return f"{self.opening}{self.lead}{(self.separator or '').join(each)}{self.end}"


HERMES = Syntax(
    "hermes",
    signs=("<tool_call>", '"arguments"'),
    opening="<tool_call>",
    lead='\n{"name": "',
    close="}\n</tool_call>",
    separator='\n<tool_call>\n{"name": "',
    end="",
)
_QWEN_XML = Syntax(
    "qwen-xml",
    signs=("<tool_call>", "<function=", "<parameter="),
    opening="<tool_call>",
    lead="\n<function=",
    middle=">\n",
    close="\n</tool_call>",
    separator="\n<tool_call>\n<function=",
    end="",
    arguments=XmlArguments,
)
_GEMMA4 = Syntax(
    "gemma4",
    signs=("<|tool_call>call:",),
    opening="<|tool_call>",
    lead="call:",
    middle="{",
    close="<tool_call|>",
    separator="<|tool_call>call:",
    end="",
    arguments=GemmaArguments,
)
_MISTRAL_ARGS = Syntax(
    "mistral-args",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opening="[TOOL_CALLS]",
    lead="",
    middle="[ARGS]",
    close="",
    separator="[TOOL_CALLS]",
    end="",
)
_MISTRAL = Syntax("mistral", ("[TOOL_CALLS]",), "[TOOL_CALLS]")
_PHI = Syntax("phi", ("<|tool|>",), "<|tool_call|>", end="]<|/tool_call|>", hint="functools")
_GRANITE3 = Syntax("granite3", ("<|tool_call|>",), "<|tool_call|>", hint="<tool_call>")
_LLAMA3 = Syntax(
    "llama3",
    signs=("ipython", '"parameters"'),
    opening='{"name"',
    lead=': "',
    middle='", "parameters": ',
    separator=None,
    end="",
    is_marked=False,
    hint="<|python_tag|>",
)

# A template's syntax is the first whose signs it contains.
SYNTAXES = {
    syntax.name: syntax
    for syntax in (_QWEN_XML, _GEMMA4, _MISTRAL_ARGS, _MISTRAL, _PHI, _GRANITE3, HERMES, _LLAMA3)
}

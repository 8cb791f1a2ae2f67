"""Hermes' JSON between tags, as Qwen2.5, Qwen3, SmolLM3 and Granite 4 write it."""

from pipit_model.text.tools.syntax import Syntax

HERMES = Syntax(
    "hermes",
    signs=("<tool_call>", '"arguments"'),
    opening="<tool_call>",
    lead='\n{"name": "',
    middle='", "arguments": ',
    close="}\n</tool_call>",
    separator='\n<tool_call>\n{"name": "',
)

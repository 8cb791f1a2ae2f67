"""Phi-4-mini's list of calls, which Granite 3 writes without the closing marker."""

from dataclasses import replace

from pipit_model.text.tools.syntax import Syntax

PHI = Syntax(
    "phi",
    signs=("<|tool|>",),
    opening="<|tool_call|>",
    lead='[{"name": "',
    middle='", "arguments": ',
    close="}",
    separator=', {"name": "',
    end="]<|/tool_call|>",
    hint="functools",
)
GRANITE = replace(PHI, name="granite3", signs=("<|tool_call|>",), end="]", hint="<tool_call>")

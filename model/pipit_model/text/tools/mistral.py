"""Mistral's older list of calls, and its newer names with arguments."""

from pipit_model.text.tools.syntax import Syntax

LISTED = Syntax(
    "mistral",
    signs=("[TOOL_CALLS]",),
    opening="[TOOL_CALLS]",
    lead='[{"name": "',
    middle='", "arguments": ',
    close="}",
    separator=', {"name": "',
    end="]",
)
WITH_ARGS = Syntax(
    "mistral-args",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opening="[TOOL_CALLS]",
    lead="",
    middle="[ARGS]",
    close="",
    separator="[TOOL_CALLS]",
)

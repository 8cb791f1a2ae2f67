"""Llama 3, whose whole reply is one call, without a marker."""

from pipit_model.text.tools.syntax import Syntax

LLAMA = Syntax(
    "llama3",
    signs=("ipython", '"parameters"'),
    opening='{"name"',
    lead=': "',
    middle='", "parameters": ',
    close="}",
    separator=None,
    is_marked=False,
    hint="<|python_tag|>",
)

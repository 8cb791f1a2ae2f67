"""Lark rules for the values that fit a schema, in every way that a model may spell them.

llguidance's own rules for JSON know one spelling of most things. A model that is denied the escape
or the exponent that it wanted goes on to write another value.

rules      arrays and objects: in JSON, in Qwen3.5's notation, and in Gemma 4's
strings    terminals for texts, with any of JSON's escapes
numbers    terminals for the numbers in a range
"""

from pipit_server.engine.grammars.notations.rules import rules_for_answer, rules_for_arguments

__all__ = ["rules_for_answer", "rules_for_arguments"]

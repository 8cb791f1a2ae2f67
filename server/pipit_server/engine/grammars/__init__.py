"""Structured output. No user's grammar is compiled or run in the process that holds the models.

constrained, processes ══ a sandbox's launcher    one for each model; it indexes the vocabulary
              ║              │ forks
              ╚═════════ answering, matchers      one for each grammar in use, under limits
"""

"""Processes for code that a small input can drive to gigabytes or minutes, as no thread can be
stopped in the middle of that. Grammars and the readers of uploads run in them.

    launcher ══ launcher_main     imports and prepares once, and has no threads
       ║            │ forks
       ╚═══════ a child           the kernel ends it at its `limits`, or when the launcher ends

`jobs` and `job_loop` run functions in such children, for a caller on an event loop.
"""

"""What the engine's process and the grammars' processes agree on.

A grammar's process is sent the grammar's kind and source, and then one `Question` at a time.
"""

import struct
from typing import Literal, NamedTuple

CPU_SECONDS = 5  # for compiling, and for each mask
MEMORY_MIB = 128

# To the launcher: FORK with a socket, which it answers with a process id or minus an errno; or
# such an id, whose process it kills, answering with the exit status.
NUMBER = struct.Struct("<q")
FORK = 0


class Question(NamedTuple):
    tokens: dict[int, list[int]]  # for each sequence that needs a mask, those not yet sent
    ended: list[int]


class Failure(NamedTuple):
    finish: Literal["rejected", "error"]
    reason: str  # a rejection's is for the caller, and an error's for the log


# A mask for each sequence in the question. A failure in their place is the process's last word.
Answer = dict[int, bytes | Failure] | Failure

"""How one sequence chooses its tokens. `kernels/reference_sampling.py` is the exact definition."""

from dataclasses import dataclass

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_SEED = 2**63 - 1
# Any colder, and dividing by the temperature could overflow.
GREEDY_BELOW = 1e-10
# In place of a token: the logits were not finite, or a mask allowed nothing.
NO_TOKEN = -1
# In place of `logprobs`, on the CPU: report only the drawn token's, after penalties, and among
# the short head's candidates if there are such. A draft needs no more, and it costs no whole head.
ESTIMATED_LOGPROB = -2


@dataclass
class SamplingParams:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # distinct token ids, each with its bias
    logprobs: int | None = None  # how many of the likeliest tokens to report; None: no logprobs
    # A hash of the prompt, mixed into the seed, or similar prompts would get the same reply.
    prompt_hash: int = 0

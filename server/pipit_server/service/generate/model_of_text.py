"""What language models and encoders both offer to /tokenize and /detokenize."""

from abc import abstractmethod

from pipit_server.service.admission.call import Call
from pipit_server.service.generate.schema import DetokenizeRequest, TokenizeRequest
from pipit_server.service.generate.text_model import TokenSpans
from pipit_server.service.served_model import CheckpointType, FactsType, ServedModel

TOKEN_BYTES = 1024  # about what a tokenizer takes for each token of its vocabulary


class ModelOfText(ServedModel[CheckpointType, FactsType]):
    """A model that has a tokenizer, and so the task "tokenize"."""

    noun = "a language model or an encoder"
    context_length: int

    @abstractmethod
    async def tokenize(self, call: Call, request: TokenizeRequest) -> TokenSpans:
        """The tokens that it would read for this input."""

    @abstractmethod
    async def detokenize(self, call: Call, request: DetokenizeRequest) -> str:
        """With special tokens spelled out."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """One token's text."""

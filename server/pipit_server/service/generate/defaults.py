"""What a model samples with where a request sets nothing."""

from typing import Any

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_server.config.sampling import SamplingFields
from pipit_server.errors import ServiceError
from pipit_server.service.generate.schema import GenerateRequest

Fields = dict[str, Any]

_CUT_OFFS = ("top_k", "top_p", "min_p")
_PUBLISHED = ("temperature", *_CUT_OFFS, "repetition_penalty")
_DESCRIBED = (*_PUBLISHED, "presence_penalty", "frequency_penalty")
# For a chat with a model that publishes neither. `python -m benchmarks.answers` measures them.
_CHAT_TEMPERATURE = {"temperature": 0.7}
_CHAT_CUT_OFFS = {"top_k": 20, "top_p": 0.8}


class SamplingDefaults:
    """The config file beats the checkpoint's `generation_config.json`, field by field."""

    def __init__(self, generation: Config, configured: SamplingFields) -> None:
        published = {name: generation.get(name) for name in _PUBLISHED}
        if not generation.flag("do_sample", True):
            published["temperature"] = 0
        self._guesses = all(published[name] is None for name in ("temperature", *_CUT_OFFS))
        try:
            chosen = SamplingFields.parse(published | configured.model_dump(exclude_unset=True))
        except ServiceError as error:
            raise CheckpointError(f"{generation.path}: {error}") from None
        self._chosen = chosen.model_dump(exclude_unset=True)

    def fill(self, request: GenerateRequest) -> GenerateRequest:
        given = request.model_fields_set
        defaults = self._beside(given, is_chat=request.messages is not None)
        unset = {name: defaults[name] for name in defaults.keys() - given}
        return request.model_copy(update=unset) if unset else request

    def describe(self, *, is_chat: bool) -> Fields:
        defaults = SamplingFields.parse(self._beside(set(), is_chat=is_chat))
        return {name: getattr(defaults, name) for name in _DESCRIBED}

    def _beside(self, given: set[str], *, is_chat: bool) -> Fields:
        """The defaults beside the `given` fields. Any chosen cut-off replaces both of Pipit's."""
        if not (is_chat and self._guesses):
            return self._chosen
        has_cut_off = any(name in given or name in self._chosen for name in _CUT_OFFS)
        return _CHAT_TEMPERATURE | ({} if has_cut_off else _CHAT_CUT_OFFS) | self._chosen

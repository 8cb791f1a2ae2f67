"""Opens the draft that a model's settings name, and refuses one that cannot guess for it."""

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import has_tokenizer
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.text.tokenizer import Tokenizer
from pipit_server.config.settings import ModelSettings
from pipit_server.kinds import open_checkpoint
from pipit_server.service.generate.text_model import TextModel


def open_draft(settings: ModelSettings, text: TextModel) -> DecoderCheckpoint | None:
    if not settings.draft or settings.speculation == "off":
        return None
    try:
        _, draft = open_checkpoint(settings.draft)
        if not isinstance(draft, DecoderCheckpoint):
            raise CheckpointError("it is not a language model")
        if draft.pairs:
            raise CheckpointError("it is an adapter, and a draft must be a whole model")
        _check_vocabulary(draft, text)
    except CheckpointError as error:
        refusal = f"{settings.draft} cannot be the --draft of {settings.name}: {error}"
        raise CheckpointError(refusal) from None
    return draft


def _check_vocabulary(draft: DecoderCheckpoint, text: TextModel) -> None:
    """Special tokens may differ, since fine-tunes of one model give their own names to spares."""
    if has_tokenizer(draft.tokenizer_folder):
        ours, theirs = text.tokenizer, Tokenizer.shared(draft.tokenizer_folder)
        special = ours.special_ids | theirs.special_ids
        for token, (wanted, found) in enumerate(
            zip(ours.spellings, theirs.spellings, strict=False)
        ):
            if wanted != found and token not in special:
                raise CheckpointError(
                    f"it has another vocabulary, in which token {token} is "
                    f"{found.decode(errors='replace')!r}, not {wanted.decode(errors='replace')!r}"
                )
    if draft.spec.vocab_size < text.vocab_size:
        raise CheckpointError(
            f"it has another vocabulary, of {draft.spec.vocab_size:,} tokens, "
            f"not {text.vocab_size:,}"
        )

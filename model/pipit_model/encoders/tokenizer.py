"""Builds the tokenizer that transformers would. Its classes overrule parts of tokenizer.json."""

import json
from dataclasses import replace
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from pipit_model.checkpoint.config import Config, read_bytes
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import CONFIG_FILE, has_tokenizer
from pipit_model.text.tokenizer.backends import LibraryEncoder
from pipit_model.text.tokenizer.definition import Definition, add_tokens, read_definition
from pipit_model.text.tokenizer.settings import TokenizerSettings

_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_NAMES = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token")
_BERTS = dict(zip(_NAMES, ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"), strict=True))
_ROBERTAS = dict(zip(_NAMES, ("<s>", "</s>", "<unk>", "<pad>", "<mask>"), strict=True))
_WORD_PIECES = {
    "BertTokenizer": _BERTS,
    "DistilBertTokenizer": _BERTS,
    "MPNetTokenizer": _ROBERTAS | {"unk_token": "[UNK]"},
}
_DEFAULT_TOKENS = _WORD_PIECES | dict.fromkeys(
    ("RobertaTokenizer", "XLMRobertaTokenizer"), _ROBERTAS
)


def read_settings(folder: Path) -> TokenizerSettings:
    settings = TokenizerSettings.read(folder)
    family = str(Config.read(folder / CONFIG_FILE, optional=True).get("model_type"))
    name = settings.class_name or _CLASSES.get(family)
    given = {key: value for key, value in settings.config.values.items() if value is not None}
    values = _DEFAULT_TOKENS.get(name or "", {}) | given
    return replace(settings, config=Config(settings.config.path, values), class_name=name)


def build_tokenizer(settings: TokenizerSettings, *, lowers_text: bool) -> tokenizers.Tokenizer:
    folder = settings.config.path.parent
    try:
        built = tokenizers.Tokenizer.from_buffer(LibraryEncoder.source_of(_definition(settings)))
        _apply_class(built, settings)
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"the tokenizer in {folder} is not usable: {error}") from None
    if lowers_text:
        rest = [] if built.normalizer is None else [built.normalizer]
        built.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return built


def _definition(settings: TokenizerSettings) -> Definition:
    folder = settings.config.path.parent
    if has_tokenizer(folder) or not (folder / "vocab.txt").exists():
        is_byte_level = settings.class_name == "RobertaTokenizer"  # GPT-2's, but for its ends
        return read_definition(
            folder, replace(settings, class_name=None) if is_byte_level else settings
        )
    if settings.class_name not in _WORD_PIECES:
        known = f"one of {', '.join(_WORD_PIECES)}, unless there is a tokenizer.json"
        raise settings.config.error("tokenizer_class", known)
    lines = read_bytes(folder / "vocab.txt").decode("utf-8-sig").removesuffix("\n").split("\n")
    vocab = {line.rstrip(): token for token, line in enumerate(lines)}
    model = tokenizers.models.WordPiece(vocab, unk_token=settings.named_tokens()["unk_token"])
    definition: Definition = json.loads(tokenizers.Tokenizer(model).to_str())
    add_tokens(definition, settings)
    return definition


def _apply_class(built: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    name, config, named = settings.class_name, settings.config, settings.named_tokens()
    if name in _WORD_PIECES and isinstance(built.model, tokenizers.models.WordPiece):
        built.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.flag("do_lower_case", True),
        )
        built.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        built.decoder = decoders.WordPiece()
    elif name == "RobertaTokenizer":
        built.pre_tokenizer = pre_tokenizers.ByteLevel(config.flag("add_prefix_space", False))
    elif name == "XLMRobertaTokenizer":
        scheme = "always" if config.flag("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        built.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        return
    sep, cls = (_with_id(built, named[key]) for key in ("sep_token", "cls_token"))
    if name in ("BertTokenizer", "DistilBertTokenizer"):
        built.post_processor = processors.BertProcessing(sep, cls)
    else:
        trims_spaces = name != "XLMRobertaTokenizer" and config.flag("trim_offsets", True)
        built.post_processor = processors.RobertaProcessing(sep, cls, trims_spaces, False)


def _with_id(built: tokenizers.Tokenizer, token: str) -> tuple[str, int]:
    if (found := built.token_to_id(token)) is None:
        raise ValueError(f"it lacks {token}")
    return token, found

"""The real encoders that tests share, and texts of every awkward kind."""

from pipit_server.bench.passages import PASSAGES

REAL_ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
ENTITY_LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
LONG = " ".join(PASSAGES * 3)
TEXTS = [
    "A pipit is a small bird.",
    "",
    LONG,
    "你好 世界。Привет, мир! مرحبا \N{BIRD} Ünïcode \ufb01 Jose\u0301 عَمّان \u2764\ufe0f",
    "  Spaces \n and <pad> [SEP] <mask> [MASK] ",
    PASSAGES[0],
]

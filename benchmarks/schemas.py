"""How many real JSON schemas are accepted, and whether every finished reply fits its schema.

python -m benchmarks.schemas FOLDER

FOLDER holds schemas as .json files, such as `data` of github.com/guidance-ai/jsonschemabench.
The replies come from a tiny model with random weights, which takes any liberty that it is left.
"""

import argparse
import json
import random
import re
import shutil
import tempfile
from collections import Counter
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any

import jsonschema

from pipit_client import InvalidRequest
from pipit_model.checkpoint.source import locate
from pipit_server import LanguageModel
from tests.support.tiny_models import save_tiny_model

_REPLIES, _MOST_TOKENS = 4, 400
_QUOTE_BIAS = 10  # or a random string would hardly ever end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--by-folder", action="store_true", help="take as many from each subfolder")
    args = parser.parse_args()
    paths = _sample(args.folder, args.count, random.Random(args.seed), args.by_folder)
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        model = _random_model(Path(folder))
        for path in paths:
            counts += _try(model, path)
    for way in ("strict", "not strict"):
        print(f"{way}: {counts[way]} of {len(paths)} accepted")
    print(f"{counts['valid']} of {counts['valid'] + counts['invalid']} finished replies are valid")
    raise SystemExit(bool(counts["invalid"]))


def _sample(folder: Path, count: int, generator: random.Random, by_folder: bool) -> list[Path]:
    paths = sorted(folder.rglob("*.json"))
    groups = [list(group) for _, group in groupby(paths, lambda path: by_folder and path.parent)]
    return [path for group in groups for path in generator.sample(group, count // len(groups))]


def _random_model(folder: Path) -> LanguageModel:
    """Its context holds the largest tool."""
    save_tiny_model(folder, "llama", vocab_size=49152, max_position_embeddings=1 << 17)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate("HuggingFaceTB/SmolLM2-135M-Instruct", None) / name, folder)
    return LanguageModel(folder, threads=1)


def _try(model: LanguageModel, path: Path) -> Counter[str]:
    schema, counts = json.loads(path.read_bytes()), Counter[str]()
    tools = [{"function": {"name": "save", "parameters": _as_arguments(schema)}}]
    calling: Any = {"tools": tools, "tool_choice": "required", "max_tokens": 16}
    answering: Any = {"json_schema": schema, "max_tokens": _MOST_TOKENS}
    answering["logit_bias"] = {model.tokenize('"')[-1]: _QUOTE_BIAS}
    for way, prompts, options in (
        ("not strict", [[{"role": "user", "content": "Save it."}]], calling),
        ("strict", list(map(str, range(_REPLIES))), answering),
    ):
        try:
            replies = model.generate(prompts, seed=0, progress=False, **options)
        except InvalidRequest as error:
            print(f"{path.name}, {way}: {error!s:.200}", flush=True)
            continue
        counts[way] += 1
        for reply in replies:
            if way == "strict" and reply.finish_reason == "stop":
                fault = _fault(path, reply.text)
                counts["invalid" if fault else "valid"] += 1
                if fault:
                    print(f"{path.name}, INVALID: {fault:.200}", flush=True)
    return counts


def _as_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool takes an object. The id keeps the schema's references pointing at itself."""
    if schema.get("type") == "object":
        return schema
    id_key = "id" if re.search("draft-0[34]", schema.get("$schema", "")) else "$id"
    draft = {"$schema": schema["$schema"]} if "$schema" in schema else {}
    value = {id_key: "urn:example:value"} | schema
    return draft | {"type": "object", "properties": {"value": value}, "required": ["value"]}


def _fault(path: Path, text: str) -> str:
    """In decimals, since 0.3 is no multiple of 0.1 in floats."""
    schema = json.loads(path.read_bytes(), parse_float=Decimal)
    validator = jsonschema.validators.validator_for(schema)(schema)

    def number(spelling: str) -> Decimal | int:
        """Since draft 6, 2.0 is an integer, which the validator does not know of a decimal."""
        value = Decimal(str(float(spelling)))
        return int(value) if validator.is_type(float(value), "integer") else value

    errors = validator.iter_errors(json.loads(text, parse_float=number))
    return next((f"{error.json_path}: {error.message}" for error in errors), "")


if __name__ == "__main__":
    main()

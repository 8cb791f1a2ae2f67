"""The real lm-eval, run as the dialects' page says, against transformers' likelihoods."""

import json
import subprocess

import pytest
import transformers

from tests.support.producers import tiny_tokenizer
from tests.support.programs import require
from tests.support.servers import clean_environment, serving
from tests.support.tiny_models import reference_logprobs, save_tiny_model

pytestmark = pytest.mark.slow

ROWS = [{"start": "the pipit", "end": " sings"}, {"start": "meadow birds", "end": " hover quickly"}]
TASK = {
    "dataset_path": "json",
    "test_split": "train",
    "doc_to_text": "{{start}}",
    "doc_to_target": "{{end}}",
    "target_delimiter": "",
}
KINDS = {
    "scores": {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]},
    "writes": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_lm_eval_scores_and_generates(tmp_path, tiny_folder):
    """The first model has another tokenizer, and the server needs a key."""
    lm_eval = require("lm_eval")
    model = save_tiny_model(tmp_path / "tiny")
    tiny_tokenizer().save_pretrained(tmp_path / "tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tiny")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    for name, kind in KINDS.items():
        task = TASK | kind | {"task": name, "dataset_kwargs": {"data_files": "rows.jsonl"}}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    models = f"first={tiny_folder}", tmp_path / "tiny"
    with serving(*models, "--dtype", "float32", "--api-key", "key") as server:
        server.http.headers["authorization"] = "Bearer key"
        options = f"base_url={server.url}/models/tiny/v1/completions,tokenizer_backend=remote"
        options += ",model=tiny,auth_token=key,max_length=128"
        command = [lm_eval, "--model", "local-completions", "--model_args", options]
        command += ["--tasks", ",".join(KINDS), "--include_path", tmp_path]
        offline = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
        subprocess.run(
            [*command, "--log_samples", "--output_path", "results"],
            cwd=tmp_path,
            env=clean_environment(**offline, HF_DATASETS_OFFLINE="1", OPENAI_API_KEY="key"),
            check=True,
        )
        greedy = {"model": "tiny", "temperature": 0, "max_tokens": 6, "stop": ["\n\n"]}
        texts = [server.generate(prompt=row["start"], **greedy)["text"] for row in ROWS]

    def answers(name):
        [path] = tmp_path.glob(f"results/*/samples_{name}_*.jsonl")
        return [json.loads(line)["filtered_resps"][0] for line in path.read_bytes().splitlines()]

    assert answers("writes") == texts
    for row, (score, _) in zip(ROWS, answers("scores"), strict=True):
        ids, start = tokenizer.encode(row["start"] + row["end"]), tokenizer.encode(row["start"])
        logprobs = reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        assert float(score) == pytest.approx(logprobs[len(start) - 1 :].sum().item(), abs=1e-3)

"""The arithmetic and the order of benchmarks/compare, which need no peer."""

import pytest

from benchmarks.compare.contenders import select_contenders
from benchmarks.compare.plan import plan_turns
from benchmarks.compare.report import markdown
from benchmarks.compare.results import append_record, score
from pipit_server.bench.errors import BenchError


def test_turns_alternate_and_follow_the_exceptions():
    contenders = select_contenders(["pipit", "transformers*"])
    exceptions = ["transformers*=1", "transformers*:solo=2", "pipit:stall=1"]
    turns = plan_turns(contenders, ["solo", "long", "stall"], 3, exceptions)
    assert [(turn.repeat, turn.contender.name, turn.workloads) for turn in turns] == [
        (0, "pipit", ["solo", "long", "stall"]),
        (0, "transformers-fp32", ["solo", "long"]),
        (1, "transformers-fp32", ["solo"]),
        (1, "pipit", ["solo", "long"]),
        (2, "pipit", ["solo", "long"]),
    ]


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(BenchError, match="no contender matches 'vllm'"):
        select_contenders(["vllm"])
    with pytest.raises(BenchError, match="matches nothing in this run"):
        plan_turns(select_contenders(["pipit"]), ["solo"], 1, ["pipit:long=1"])


def test_ratios_are_of_medians_to_the_best_peer_of_the_class(tmp_path):
    results = tmp_path / "results.jsonl"
    for engine, precision, rates, stall in [
        ("pipit", "16-bit", (60, 90, 30), 100),
        ("steady", "16-bit", (40, 40, 40), 800),
        ("erratic", "16-bit", (10, 20, 99), 400),
        ("quantised", "int8", (500,), 1),
    ]:
        who = {"contender": engine, "engine": engine, "model": "gpt2", "precision": precision}
        for rate in rates:
            counts = {"seconds": 2, "output_tokens": 2 * rate, "prompt_tokens": 20 * rate}
            for workload in ("solo", "long"):
                append_record(results, "workload", who | counts | {"workload": workload})
        waits = {"workload": "stall", "between_tokens_ms": {"p99": stall}}
        append_record(results, "workload", who | waits)
    lines = markdown(results).splitlines()
    assert "| pipit | 60.0 (30.0-90.0, n=3) | 600 (300-900, n=3) | 100 (n=1) |" in lines
    assert "| pipit to the best peer | 1.50 | 1.50 | 4.00 |" in lines


def test_deep_is_judged_by_its_prompt_and_left_out_where_it_does_not_fit():
    record = {"workload": "deep", "prompt_tokens": 6000, "seconds": 12}
    assert (score(record), score(record | {"first_token_ms": {"max": 10_000}})) == (500, 600)
    turns = plan_turns(select_contenders(["*ik_llama.cpp-q8"]), ["deep"], 1, [])
    assert [turn.contender.name for turn in turns] == ["smollm2-ik_llama.cpp-q8"]

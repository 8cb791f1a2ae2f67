import pytest

from pipit_model import system
from pipit_server.engine import host
from pipit_server.engine.limits import EngineOptions, PoolTooLargeError, StateSizes, resolve_limits

TOKEN_BYTES = 32 << 10


def test_a_small_model_takes_only_what_its_limits_need():
    limits = resolve_limits(
        EngineOptions(max_running=2), "cpu", StateSizes(100, TOKEN_BYTES), 1 << 40
    )
    assert (limits.pages, limits.context_length) == (14, 100)


def test_a_huge_context_is_capped_to_the_pool():
    limits = resolve_limits(EngineOptions(), "cpu", StateSizes(131072, TOKEN_BYTES), 1 << 30)
    assert limits.context_length == limits.pages * 16 == 16384


def test_a_pool_that_cannot_fit_gives_the_numbers():
    with pytest.raises(PoolTooLargeError, match=r"65,536 tokens needs 2,048 MiB.*1,024 MiB free"):
        resolve_limits(
            EngineOptions(kv_cache_tokens=65536), "cpu", StateSizes(100, TOKEN_BYTES), 1 << 30
        )


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_the_cgroup_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"membership": "0::/pod/box"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")
    assert host.default_threads() == threads


def test_memory_follows_the_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    assert host.free_memory() > 0
    (tmp_path / "memory.max").write_text("1000\n")
    assert host.free_memory() == 0


@pytest.mark.parametrize(
    ("options", "pace", "tokens"),
    [({}, 1, 96), ({}, 2, 192), ({"threads": 8}, 2, 768), ({"step_tokens": 50}, 2, 50)],
)
def test_a_step_grows_with_the_speed_of_the_products(options, pace, tokens):
    limits = resolve_limits(
        EngineOptions(**options), "cpu", StateSizes(100, TOKEN_BYTES), 1 << 40, pace
    )
    assert limits.step_tokens == tokens

"""What a Serve config's `args` become. This needs no Ray."""

import pytest
import yaml

from pipit_server.config.settings import SettingsError
from pipit_server.ray_serve.options import deployment_options, replica_flags, replica_settings
from tests.deploy.programs import DEPLOY


def test_the_shipped_args_are_settings_and_keys_come_from_the_node():
    [application] = yaml.safe_load((DEPLOY / "ray/serve.yaml").read_text())["applications"]
    settings = replica_settings(*replica_flags(application["args"]), {"PIPIT_API_KEY": "key"})
    assert [model.name for model in settings.models] == ["gpt2", "digits"]
    assert (settings.threads, settings.api_key) == (2, ("key",))


def test_a_replica_may_do_without_a_key_if_it_is_told_to():
    assert replica_settings(*replica_flags({"no_auth": True}), {}).api_key == ()


@pytest.mark.parametrize(
    ("device", "cluster_has_gpus", "gpus"),
    [("auto", True, 1), ("auto", False, 0), ("cpu", True, 0), ("cuda", False, 1)],
)
def test_a_replica_reserves_its_threads_and_perhaps_a_gpu(device, cluster_has_gpus, gpus):
    _, flags = replica_flags({"device": device, "threads": 3})
    resources = deployment_options(flags, cluster_has_gpus=cluster_has_gpus)["ray_actor_options"]
    assert resources == {"num_cpus": 3, "num_gpus": gpus}


@pytest.mark.parametrize(
    ("args", "requests"), [({"device": "cpu"}, 128), ({}, 512), ({"max-running": 100}, 200)]
)
def test_ray_sends_a_replica_enough_to_fill_its_batch(args, requests):
    _, flags = replica_flags(args)
    assert deployment_options(flags, cluster_has_gpus=True)["max_ongoing_requests"] == requests


@pytest.mark.parametrize(
    ("args", "environment", "message"),
    [
        ({"max_runing": 1}, {}, "unknown arg `max_runing`"),
        ({"port": 1}, {}, "unknown arg `port`"),
        ({"models": "digits"}, {}, "`models` must be a list"),
        ({"max-running": 0}, {}, "max-running must be"),
        ({}, {}, "a key in PIPIT_API_KEY, or put `no_auth: true`"),
        ({"tls_cert": "cert.pem"}, {}, "`tls_cert` does not work on Ray"),
        ({}, {"PIPIT_ADMIN_KEY": "key"}, "`admin_key` does not work on Ray"),
    ],
)
def test_what_cannot_work_is_refused(args, environment, message):
    with pytest.raises(SettingsError, match=message):
        replica_settings(*replica_flags(args), environment)

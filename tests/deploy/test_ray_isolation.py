"""The Ray tests stay out of any run that could reach a network."""

import socket
import sys

import pytest

from tests.ray_serve.cluster import running_cluster


def test_ray_is_not_started_beside_another_interface(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that a broken guard starts nothing either
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(pytest.exit.Exception, match="eth0"), running_cluster(tmp_path):
        pass

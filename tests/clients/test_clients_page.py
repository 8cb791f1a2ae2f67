"""The examples of docs/clients.md. .ci/check-client-install runs the one that installs."""

import re

import pytest

from tests.support.manual import ROOT, check_page
from tests.support.servers import serving


@pytest.mark.slow
def test_each_example_prints_what_the_page_shows(tmp_path):
    models = re.search(r"^pipit serve (.*)", (ROOT / "docs/clients.md").read_text(), re.MULTILINE)
    with serving(*models[1].split()) as server:
        check_page("docs/clients.md", server, tmp_path)

"""Headless Firefox, through geckodriver, since Playwright cannot drive a released build."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import httpx

from tests.support.programs import require
from tests.support.servers import wait_until

ENTER, ESCAPE = "\ue007", "\ue00c"

_PROGRAMS = Path("/opt/pipit-firefox/bin")  # from .ci/install-client-tools
# Beside those that geckodriver sets. The servers are at 127.0.0.1, so no name needs to resolve.
_OFFLINE = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "app.normandy.enabled": False,
    "dom.push.connection.enabled": False,
}


class Firefox:
    """Each method waits until the element that it is given is shown."""

    def __init__(self, http, session):
        self._http, self._session = http, session

    def send(self, command, **fields):
        reply = self._http.post(f"{self._session}/{command}", json=fields)
        assert reply.is_success, reply.text
        return reply.json()["value"]

    def run(self, script, *arguments):
        return self.send("execute/sync", script=script, args=arguments)

    def find(self, selector):
        shown = "return [...document.querySelectorAll(arguments[0])].find(x => x.checkVisibility())"
        return wait_until(lambda: self.run(shown, selector))

    def _act(self, selector, action, **fields):
        [element] = self.find(selector).values()
        self.send(f"element/{element}/{action}", **fields)

    def click(self, selector):
        self._act(selector, "click")

    def type(self, selector, text):
        self._act(selector, "value", text=text)

    def fill(self, selector, text):
        self._act(selector, "clear")
        self.type(selector, text)

    def point(self, *actions):
        self.send("actions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def texts(self, selector):
        self.find(selector)
        read = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return self.run(read, selector)

    def box(self, selector):
        return self.run("return arguments[0].getBoundingClientRect().toJSON()", self.find(selector))


@contextlib.contextmanager
def running_firefox(folder):
    binary, log = require(_PROGRAMS / "FirefoxApp/firefox"), folder / "log"
    command = [require(_PROGRAMS / "geckodriver"), "--port", "0", "--websocket-port", "0"]
    environment = os.environ | {"HOME": str(folder)}
    with log.open("w") as output:
        driver = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        address = wait_until(lambda: re.search(r"Listening on (\S+)\n", log.read_text()))[1]
        with httpx.Client(base_url=f"http://{address}", timeout=120, trust_env=False) as http:
            options = {"binary": binary, "args": ["-headless"], "prefs": _OFFLINE}
            wanted = {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": options}}}
            reply = http.post("/session", json=wanted)
            assert reply.is_success, reply.text
            session = f"/session/{reply.json()['value']['sessionId']}"
            try:
                yield Firefox(http, session)
            finally:
                http.delete(session)
    finally:
        driver.terminate()
        driver.wait()

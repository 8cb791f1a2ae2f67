"""Starts a server on loopback, runs every locust file against it for a while, and stops it.

Any other flag goes to locust, such as --max-first-token-ms 500. The exit code is locust's.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_FILES = sorted(Path(__file__).parent.glob("locust_*.py"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--models", nargs="+", default=[], metavar="MODEL", help="default: those of pipit serve")
    add("--users", type=int, default=9, help="over the three transports (default: %(default)s)")
    add("--seconds", type=int, default=30, help="default: %(default)s")
    add("--report", type=Path, default="build/load.html", help="default: %(default)s")
    args, for_locust = parser.parse_known_args()
    if args.users < 1 or args.seconds < 1:
        parser.error("--users and --seconds must be at least 1")
    args.report.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children end too

    with _serving(args.models) as (url, grpc_address):
        command = [
            *("locust", "--headless", "--only-summary", "--html", str(args.report)),
            *("--locustfile", ",".join(map(str, _FILES))),
            *("--users", str(args.users), "--spawn-rate", str(args.users)),
            *("--run-time", str(args.seconds), *for_locust),
            *("--host", url, "--grpc-url", f"grpc://{grpc_address}"),
        ]
        with _running(command) as locust:
            exit_code = locust.wait()
    print(f"The report is {args.report}")
    return exit_code


@contextlib.contextmanager
def _serving(models: list[str]) -> Iterator[tuple[str, str]]:
    ports = ["--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"]
    with _running(["pipit_server", "serve", *models, *ports], subprocess.PIPE) as server:
        banner = ""
        for line in server.stdout or ():
            banner += line
            if found := re.search(r"REST +(http\S+).*\n +gRPC +(\S+)", banner):
                yield found[1], found[2]
                return
        sys.exit("The server did not start.")


@contextlib.contextmanager
def _running(module: list[str], stdout: int | None = None) -> Iterator["subprocess.Popen[str]"]:
    environment = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    command = [sys.executable, "-m", *module]
    with subprocess.Popen(command, stdout=stdout, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

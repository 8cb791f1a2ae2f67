"""Load over gRPC, with streamed replies. `--grpc-url` is the server's."""

import argparse

import grpc.experimental.gevent
from locust import events

from traffic import PipitUser

grpc.experimental.gevent.init_gevent()  # or one user's call would block all the others


class GrpcUser(PipitUser):
    transport = "gRPC"
    streams = True

    def url(self) -> str:
        return str(self.environment.parsed_options.grpc_url)


def _add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grpc-url", default="grpc://127.0.0.1:50051", help="grpc:// or grpcs://")


events.init_command_line_parser.add_listener(_add_flag)  # type: ignore[no-untyped-call]

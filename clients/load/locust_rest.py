"""Load over REST, with whole replies. `--host` is the server's URL."""

from traffic import PipitUser


class RestUser(PipitUser):
    transport = "REST"
    streams = False

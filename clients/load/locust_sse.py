"""Load over REST, with replies as server-sent events. `--host` is the server's URL."""

from traffic import PipitUser


class SseUser(PipitUser):
    transport = "SSE"
    streams = True

import json

from pipit_server.bench.client import RecordedReply
from pipit_server.bench.figures import Percentiles, first_token_waits, gaps_between_tokens
from pipit_server.bench.replies import TimedReply, read_reply
from pipit_server.bench.workloads import LoadRequest

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(**fields):
    event = f"data: {json.dumps(fields)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def reply(sent_at, *arrivals):
    return TimedReply(sent_at, list(arrivals), prompt_tokens=1, output_tokens=1, cached_tokens=0)


def test_an_event_is_timed_by_the_packet_that_completes_it():
    token = chunk(choices=[{"text": "a"}])
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 8},
    }
    packets = [
        (1, HEAD),
        (2, token),
        (3, token[:15]),
        (4, token[15:]),
        (5, token + token),
        (6, chunk(choices=[{"text": "", "finish_reason": "length"}])),
        (7, chunk(choices=[], usage=usage) + b"0\r\n\r\n"),
    ]
    recording = RecordedReply(LoadRequest([1], max_tokens=4, seed=0), sent_at=0.5, packets=packets)
    assert read_reply(recording) == TimedReply(0.5, [2, 4, 5, 5], 9, 4, 8)


def test_waits_are_taken_within_each_reply():
    replies = [reply(0, 2, 3, 7), reply(10, 15, 17)]
    assert first_token_waits(replies) == [2, 5]
    assert gaps_between_tokens(replies, []) == [1, 4, 2]


def test_only_gaps_that_overlap_a_pending_prompt_count_as_stalls():
    stream = reply(0, 1, 2, 4, 7, 11, 16, 22)
    assert gaps_between_tokens([stream], [reply(3, 5, 9), reply(12, 13)]) == [2, 3, 5]


def test_percentiles_are_nearest_ranks_in_milliseconds():
    assert Percentiles.of([n / 1000 for n in range(200, 0, -1)]) == Percentiles(100, 180, 198, 200)
    assert Percentiles.of([0.003, 0.001, 0.002]) == Percentiles(2, 3, 3, 3)
    assert Percentiles.of([]) is None

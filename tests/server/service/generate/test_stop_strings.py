from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_server.service.generate.stop_strings import StopFilter


@settings(max_examples=400)
@given(
    pieces=st.lists(st.text("ab", max_size=3), min_size=1, max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_streaming_gives_what_searching_the_whole_text_gives(pieces, stops):
    stop_filter, whole, released = StopFilter(stops), "", ""
    for count, piece in enumerate(pieces, 1):
        whole += piece
        released += stop_filter.push(piece, is_last=count == len(pieces))
        starts = [whole.find(stop) for stop in stops if stop in whole]
        assert stop_filter.has_stopped == bool(starts)
        if starts:
            assert released == whole[: min(starts)]
            return
        held = whole.removeprefix(released)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert released == whole

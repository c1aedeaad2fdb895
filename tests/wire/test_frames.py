import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.wire import frames

FRAMES = st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**32 - 1), st.binary(max_size=300)))


@given(FRAMES, st.integers(1, 40))
def test_frames_survive_any_cutting(sent, step):
    data, decoder = b"".join(frames.encode(*frame) for frame in sent), frames.Decoder()
    assert [frame for at in range(0, len(data), step) for frame in decoder.feed(data[at : at + step])] == sent


def test_an_oversized_frame_is_refused_on_its_header():
    assert frames.Decoder().feed(frames.HEADER.pack(frames.MAX_PAYLOAD, 1, 1)) == []
    with pytest.raises(frames.FrameError, match="over the limit"):
        frames.Decoder().feed(frames.HEADER.pack(frames.MAX_PAYLOAD + 1, 1, 1))

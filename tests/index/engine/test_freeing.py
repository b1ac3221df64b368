import time
import weakref

from index.engine import freeing


class Slow:
    def __del__(self):
        time.sleep(0.001)


def test_what_is_owned_is_freed_with_a_pause_after_each_piece_and_the_rest_is_left(monkeypatch):
    shared = [Slow()]
    shared.append(shared)
    held = [{"own": (Slow(), [Slow()]), "shared": shared}]
    own = [weakref.ref(held[0]["own"][0]), weakref.ref(held[0]["own"][1][0])]
    alive_at_pauses = []

    class Clock:
        monotonic = time.monotonic

        def sleep(_):
            alive_at_pauses.append(sum(piece() is not None for piece in own))

    monkeypatch.setattr(freeing, "time", Clock)
    freeing.free_slowly(held)
    assert {1, 0} <= set(alive_at_pauses) and not held and len(shared) == 2

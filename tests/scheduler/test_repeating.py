import threading

from index.errors import UnavailableError
from scheduler.repeating import repeating


def test_a_failed_step_is_tried_again_and_only_a_surprise_has_a_traceback(caplog):
    stopping, failures = threading.Event(), [KeyError("odd"), UnavailableError("down")]

    def _poll():
        if failures:
            raise failures.pop()
        stopping.set()

    thread = repeating(_poll, 0.001, stopping)
    thread.start()
    thread.join()
    assert [(record.getMessage(), bool(record.exc_info)) for record in caplog.records] == [
        ("poll will be tried again: down", False),
        ("poll will be tried again: 'odd'", True),
    ]

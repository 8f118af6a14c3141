import os
import signal
import threading

import pytest

from h5store.storage.background import map_ahead


@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_results_come_in_order_and_an_error_in_its_turn(kind):
    def square(number):
        if number == 5:
            raise kind
        return number**2

    before, results = set(threading.enumerate()), []
    with pytest.raises(kind):
        results.extend(map_ahead(square, range(100), 4, 3))
    assert results == [0, 1, 4, 9, 16]
    assert set(threading.enumerate()) <= before


@pytest.mark.timeout(60)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_two_calls_may_fork_at_the_same_time():
    together = threading.Barrier(2)

    def fork(number):
        if number:  # the first call is made alone
            together.wait()
        child = os.fork()
        if not child:
            os._exit(number)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert list(map_ahead(fork, range(3), 2, 2)) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_goes_on_without_the_threads():
    results = map_ahead(abs, range(10), 2, 2)
    assert next(results) == 0
    child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(sum(results))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == sum(results) == 45

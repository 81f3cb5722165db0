import threading

import pytest

from dsrlhf.connections import ask_each


def test_answers_come_in_the_order_of_their_requests():
    second_is_done = threading.Event()

    def ask(request):
        assert request == "b" or second_is_done.wait(30)
        second_is_done.set()
        return request.upper()

    assert ask_each(ask, "ab", at_once=2) == ["A", "B"]
    assert ask_each(ask, "", at_once=2) == []


def test_no_request_starts_after_a_failure_and_none_is_waited_for():
    asked, under_way, release, ended = [], threading.Event(), threading.Event(), threading.Event()

    def ask(request):
        asked.append(request)
        if request == 0:
            under_way.set()
            release.wait(30)
            ended.set()
        under_way.wait(30)
        raise ConnectionError(f"request {request}")

    with pytest.raises(ConnectionError, match="request 1"):
        ask_each(ask, range(1000), at_once=2)
    assert not ended.is_set()
    release.set()
    assert sorted(asked) == [0, 1]

from tests.support.traces import awaited, conversation, request, sub_agent


def timed(name, *times, **others):
    return conversation(*(request(t, 1, **others) for t in times), id=name)


def times(trace):
    return [(entry.conversation, entry.time_s) for entry in trace.entries]


def test_recorded_times_are_kept_without_a_concurrency(read):
    assert times(read(timed("a", 7, 90_000), timed("b", 3))) == [(0, 3), (1, 7), (1, 90_000)]


def test_conversation_takes_the_first_free_lane_and_waits_for_it(read):
    given = timed("a", 0, 10, 100), timed("b", 0, 10, api_time=2), timed("c", 500, 510)
    trace = read(*given, concurrency=2)
    assert times(trace) == [(0, 0), (1, 5), (0, 10), (1, 15), (2, 17), (2, 27), (0, 100)]
    assert awaited(trace) == [[], [], [0], [1], [3], [4], [2]]


def test_lane_is_held_by_a_sub_agent_that_outlasts_its_parent(read):
    first = conversation(request(0, 1), sub_agent(1, request(0, [9], api_time=50)), request(5, 2))
    trace = read(first, timed("b", 0), concurrency=1)
    assert times(trace) == [(0, 0), (0, 1), (0, 5), (1, 51)]
    assert awaited(trace)[-1] == [1, 2]


def test_long_idle_time_is_cut_but_a_long_request_is_not(read):
    given = request(0, 1, api_time=400), request(420, 2), request(9000, 3), request(9004, 4)
    trace = read(conversation(*given), concurrency=8)
    found = [(entry.time_s, entry.pause_s) for entry in trace.entries]
    assert found == [(0, 0), (420, 20), (720, 300), (724, 4)]
    assert "1 at a time, since there are no more" in trace.notes[0]
    assert "300 s are cut to that: 1 " in trace.notes[1]

import pytest

from tests.support.rig import tokens


@pytest.fixture
def make_busy(make_rig):
    """A rig whose pool may have thrashed, and which has a long reply under way."""

    def make_busy(thrashes=True, **options):
        size_bytes = make_rig("llama").pool.geometry.request_bytes(1500)
        rig = make_rig("llama", device_cache=size_bytes, **options)
        for turn in range(24 * thrashes):
            rig.now_s += 1
            rig.run(tokens(500, turn % 8), max_tokens=1)
        rig.warm = rig.run(tokens(200), max_tokens=1).history
        rig.long = rig.submit(tokens(20), max_tokens=300)
        rig.step()
        return rig

    return make_busy


def test_warm_turn_goes_before_a_cold_one_whose_wait_is_bounded(make_busy):
    rig = make_busy(max_hold_back=10)
    cold, warm = rig.submit(tokens(400)), rig.submit(rig.warm + tokens(150))
    rig.step(20)
    assert (len(warm.reply), cold.reply, rig.counters["held_back_requests"]) == (8, [], 1)
    rig.now_s += 10
    rig.step(10)
    assert len(cold.reply) == 8
    assert not rig.long.output.finish_reason


@pytest.mark.parametrize(
    ("options", "started"), [({}, 1), ({"max_hold_back": 30}, 2), ({"queue_timeout": 60}, 2)]
)
def test_overdue_ones_go_in_one_at_a_time_unless_a_limit_is_stated(make_busy, options, started):
    rig = make_busy(**options)
    colds = [rig.submit(tokens(400, seed)) for seed in (100, 101)]
    rig.step(2)
    rig.now_s += 30
    rig.step()
    assert len(rig.engine.scheduler.running) == 1 + started
    rig.step(30)
    assert [len(each.reply) for each in colds] == [8, 8]
    assert not rig.long.output.finish_reason


def test_cold_one_does_not_wait_for_an_idle_server(make_busy):
    rig = make_busy()
    cold = rig.submit(tokens(400))
    rig.step(5)
    assert not cold.reply
    rig.engine.cancel(rig.long.job)
    rig.step(10)
    assert len(cold.reply) == 8


def test_holding_causes_no_timeout(make_busy):
    rig = make_busy(queue_timeout=4)
    cold = rig.submit(tokens(400))
    for _ in range(20):
        rig.step()
        rig.now_s += 1
    assert (cold.error, len(cold.reply), rig.counters["held_back_requests"]) == (None, 8, 1)


@pytest.mark.parametrize("options", [{"thrashes": False}, {"policy": "lru"}, {"max_hold_back": 0}])
def test_otherwise_nobody_is_held(make_busy, options):
    rig = make_busy(**options)
    cold = rig.submit(tokens(400))
    rig.step(10)
    assert len(cold.reply) == 8


def test_choices_of_one_request_go_in_together(make_busy):
    rig = make_busy()
    cold = rig.submit(tokens(400), n=4)
    rig.step(3)
    rig.engine.cancel(rig.long.job)
    rig.step(12)
    assert [len(each.token_ids) for each in cold.outputs.values()] == [8] * 4


@pytest.mark.parametrize("relief", ["time", "room"])
def test_nobody_is_held_once_the_pressure_is_over(make_busy, relief):
    rig = make_busy()
    if relief == "time":
        rig.now_s += 3600
    else:
        rig.cache.prefix_cache.make_room(lambda: rig.pool.capacity_bytes // 2)
    cold = rig.submit(tokens(400))
    rig.step(10)
    assert len(cold.reply) == 8

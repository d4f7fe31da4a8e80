from types import SimpleNamespace

import pytest

from warmturn.cache.held_state import ResumeState
from warmturn.cache.layout import Layout, StateClass
from warmturn.pool.blocks import StaleHandleError
from warmturn.pool.pages import Geometry, PagePool


@pytest.fixture
def copies():
    return []


@pytest.fixture
def pool(copies):
    return PagePool(
        Geometry(Layout(2), 32, ()),
        20,
        SimpleNamespace(copy=lambda source, _: copies.append(source)),
    )


def cached_span(pool, length):
    state = pool.open(ResumeState(), length)
    pool.grow(state, length, length)
    state.position = length
    span = pool.keep(state, StateClass.FULL, 0, length)
    pool.close(state)
    return span


@pytest.mark.parametrize(("length", "copied"), [(40, 1), (64, 0)])
def test_only_a_shared_partial_page_is_copied(length, copied, pool, copies):
    span = cached_span(pool, length)
    state = pool.open(ResumeState(length, [span]), 100)
    pool.grow(state, length + 1, length + 1)
    own = state.tables[StateClass.FULL].rows
    assert len(copies) == copied
    assert (own[:2] == span.table).all(axis=1).tolist() == [True, not copied]


def test_spent_handle_raises(pool):
    span = cached_span(pool, 40)
    pool.split(span, 10)
    with pytest.raises(StaleHandleError):
        pool.drop(span)
    with pytest.raises(StaleHandleError):
        pool.open(ResumeState(40, [span]), 100)


def test_handle_to_a_page_that_was_freed_and_reused_raises(pool):
    span = cached_span(pool, 40)
    pool.blocks.release(span.table)
    assert (cached_span(pool, 40).table == span.table).all()
    with pytest.raises(StaleHandleError):
        pool.open(ResumeState(40, [span]), 100)

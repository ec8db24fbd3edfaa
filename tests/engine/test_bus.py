import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trioagent as ta
from tests.support.runs import collect, echo, names, only, scripted, until
from trioagent.testing import call

pytestmark = pytest.mark.virtual_time


def busy(request):
    return call("echo", text="x") if len(request.history) < 20 else "done"


async def test_a_slow_subscriber_holds_the_turn_back_and_loses_nothing():
    async with scripted(busy, tools=[echo]) as run, run.events(buffer=4) as events:
        await run.send("go")
        await wait_all_tasks_blocked()
        assert len(run.provider.requests) == 0
        seen = []
        while not only(ta.TurnEnd, seen):
            seen.append(await anext(events))
            await trio.sleep(1)
    assert len(only(ta.ToolDone, seen)) == 10


async def test_a_dropping_subscriber_holds_nothing_back_and_is_told_what_it_missed():
    async with (
        scripted(busy, tools=[echo]) as run,
        run.events(buffer=2, overflow="drop") as dropping,
        run.events() as whole,
    ):
        await run.turn("go")
    everything = [event async for event in whole]
    assert [e async for e in dropping] == [ta.Lagged(len(everything) - 2), *everything[-2:]]


@pytest.mark.parametrize("how", ["interrupt", "stop"])
async def test_interrupt_and_stop_never_wait_for_a_subscriber(how):
    async with scripted(busy, tools=[echo]) as run, run.events(buffer=8) as events:
        await run.send("go")
        await wait_all_tasks_blocked()
        await run.stop() if how == "stop" else run.interrupt()
        await run.wait_idle()
        assert trio.current_time() == 0
        assert (await until(events, ta.TurnEnd)).outcome == "interrupted"


async def test_a_subscriber_that_leaves_frees_the_turn():
    async with scripted(busy, tools=[echo]) as run, run.events(buffer=1):
        await run.send("go")
        await wait_all_tasks_blocked()
    assert run.history[-1].text == "done"


async def test_a_long_reply_can_be_awaited_before_its_events_are_read():
    text = "word " * 20_000
    async with scripted([text]) as run, run.events() as events:
        await run.turn("go")
    chunks = only(ta.StreamChunk, [event async for event in events])
    assert "".join(chunk.text for chunk in chunks) == text
    assert len(chunks) < 16_384


async def test_a_stream_never_joins_chunks():
    async with scripted(["word " * 1000]) as run, run.stream("go") as events:
        await trio.sleep(10)
        assert len(only(ta.StreamChunk, [event async for event in events])) == 1000


async def test_a_stream_carries_only_its_own_turn():
    async with scripted(["one", "two"]) as run:
        await run.send("first")
        assert {event.turn for event in await collect(run, "second")} == {"msg_2"}


async def test_types_narrow_a_subscription_and_it_ends_with_the_run():
    async with scripted(["hi"]) as run, run.events(ta.TurnStart, ta.TurnEnd) as events:
        await run.turn("go")
        await run.stop()
        assert names([event async for event in events]) == ["TurnStart", "TurnEnd"]
        async with run.events() as late:
            assert [event async for event in late] == []


@pytest.mark.parametrize(
    ("types", "options"),
    [
        ([str], {}),
        ([], {"buffer": 0}),
        ([], {"overflow": "x"}),
        ([], {"overflow": "drop", "answers": True}),
    ],
)
async def test_a_bad_subscription_is_refused(types, options):
    async with scripted([]) as run:
        with pytest.raises((TypeError, ValueError)):
            run.events(*types, **options)

import pytest
import trio

import trioagent as ta
from tests.support.runs import echo, hang, results, scripted
from trioagent import Agent, AgentError, Limits, Model, Price, run_once, tool
from trioagent.testing import ScriptedProvider, call, fake_services

pytestmark = pytest.mark.virtual_time

ECHO = call("echo", text="x")


def obedient(request):
    return "summary" if request.tools_off else [ECHO, ECHO]


@pytest.mark.parametrize(
    ("limits", "ran"),
    [(Limits(rounds=2), 4), (Limits(tool_calls=3), 3), (Limits(tokens=20), 4), (Limits(), 100)],
)
async def test_a_limit_earns_one_last_round_with_tools_off(limits, ran):
    async with scripted(obedient, tools=[echo], limits=limits) as run:
        reply = await run.turn("go")
    assert (reply.outcome, reply.text) == ("limit", "summary")
    assert sum(each.ok for each in results(run)) == ran
    assert "reached its limit" in run.provider.requests[-1].history[-1].text


async def test_t7_a_model_that_ignores_the_last_round_still_stops():
    async with scripted([ECHO, ECHO, "next"], tools=[echo], limits=Limits(rounds=1)) as run:
        assert (await run.turn("go")).outcome == "limit"
        assert (await run.turn("again")).outcome == "completed"
    assert [each.ok for each in results(run)] == [True, False]


async def test_time_fails_the_turn_at_once():
    async with scripted([call("hang"), "ok"], tools=[hang], limits=Limits(seconds=9)) as run:
        with pytest.raises(AgentError) as caught:
            await run.turn("go")
        assert (caught.value.failure.limit, trio.current_time()) == ("seconds", 9)
        assert (await run.turn("again")).text == "ok"


async def test_cost_fails_the_turn_at_once():
    agent = Agent(Model("m", price=Price(1e5, 2e5)), tools=[echo], limits=Limits(cost=3))
    async with fake_services(provider=ScriptedProvider(obedient)) as services:
        with pytest.raises(AgentError) as caught:
            await run_once(agent, "go", services)
    assert (caught.value.failure.limit, caught.value.usage.cost) == ("cost", 4)


async def test_a_cost_limit_on_a_model_of_unknown_price_is_refused():
    with pytest.raises(ValueError, match="price of test:model is unknown"):
        async with scripted([], limits=Limits(cost=1)):
            pass


async def test_children_spend_from_their_parents_limits():
    @tool
    async def delegate(ctx: ta.ToolContext) -> str:
        async with ctx.open_child(Agent("m", tools=[echo])) as child:
            return (await child.turn("work")).outcome

    script = [call("delegate"), *[obedient] * 4]
    async with scripted(script, tools=[delegate], limits=Limits(rounds=3)) as run:
        assert (await run.turn("go")).outcome == results(run)[0].text == "limit"
    assert [each.tools_off for each in run.provider.requests] == [False] * 3 + [True] * 2


def test_limits_must_be_positive():
    with pytest.raises(ValueError, match=r"Limits\.parallel_tools"):
        Limits(parallel_tools=0)

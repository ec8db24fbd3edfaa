import pytest
from msgspec import Struct

import trioagent as ta
from tests.support.runs import collect, echo, hang, make_deploy, only, results, scripted, until
from trioagent import Agent, Limits
from trioagent.hooks import Permissions
from trioagent.testing import call
from trioagent.tools import as_tool, ask_user, complete_task, spawn

pytestmark = pytest.mark.virtual_time


class Sum(Struct):
    terms: list[int]


async def test_a_child_has_its_own_history_and_types():
    adder = as_tool(Agent("m", name="the adder", system="You add.", input=Sum, output=int))
    assert "terms" in adder.spec.parameters["properties"]["task"]["properties"]
    async with scripted(
        [call("the_adder", task={"terms": [1, 2]}), "3", "ok"], tools=[adder]
    ) as run:
        await run.turn("go")
    child = run.provider.requests[1]
    assert ([item.text for item in child.history], results(run)[0].text) == (
        ['{"terms":[1,2]}'],
        "3",
    )


async def test_an_interrupt_ends_the_child():
    async with scripted([call("spawn", task="wait"), call("hang")], tools=[spawn, hang]) as run:
        async with run.stream("go") as events:
            while not isinstance((await until(events, ta.Subagent)).event, ta.ToolStart):
                pass
            assert "tool hang" in run.tasks()
        assert list(run.tasks()) == ["run session_1", "inbox"]
    (child,) = await run.store.children(run.session)
    assert (await run.store.records(child))[-1].outcome == "interrupted"


@pytest.mark.parametrize(
    ("limits", "said", "children"),
    [(Limits(depth=2), "depth is 2", 2), (Limits(children=1), "children is 1", 1)],
)
async def test_depth_and_count_are_bounded(limits, said, children):
    def eager(request):
        return call("spawn", task="more") if len(request.history) == 1 else request.history[-1].text

    async with scripted(eager, tools=[spawn], limits=limits) as run:
        assert said in (await run.turn("go")).text
    assert len(await run.store.family(run.session)) == 1 + children


@pytest.mark.parametrize(
    ("rules", "deployed"), [({"yes": True}, ["prod"]), ({"yes": True, "deny": ["deploy"]}, [])]
)
async def test_the_parents_rules_judge_the_childs_calls(rules, deployed):
    deploy, done = make_deploy()
    script = [call("kid", task="ship"), call("deploy", env="prod"), "kid done", "ok"]
    kid = as_tool(Agent("m", name="kid", tools=[deploy]))
    async with scripted(script, tools=[kid], hooks=[Permissions(**rules)]) as run:
        await run.turn("go")
    assert done == deployed


async def test_a_child_that_ran_out_says_so():
    kid = as_tool(Agent("m", name="kid", tools=[echo], limits=Limits(rounds=1)))
    async with scripted(
        [call("kid", task="x"), call("echo", text="x"), "half", "ok"], tools=[kid]
    ) as run:
        await run.turn("go")
    assert results(run)[0].text == "[It stopped at a limit, so this may be incomplete.]\nhalf"


async def test_a_childs_question_suspends_and_complete_task_ends_each_turn():
    script = [call("spawn", task="x"), call("ask_user", question="Which?")]
    script += [lambda r: call("complete_task", summary=r.history[-1].text)] * 2
    async with scripted(script, tools=[spawn, ask_user, complete_task], ask="suspend") as run:
        (request,) = only(ta.AskRequest, await collect(run, "go"))
        run.respond_to_ask(request.id, "blue")
        assert (await run.resume()).text == "blue"

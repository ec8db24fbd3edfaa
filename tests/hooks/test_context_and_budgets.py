"""The context builder, limit warnings, the shared budget and reflection."""

from contextlib import suppress

import pytest
import trio

import trioagent as ta
from tests.support.runs import collect, echo, only, scripted
from trioagent import Agent, AgentError, Budget, Limits, Message, Model, Price, run_once
from trioagent.failures import ProviderFailed
from trioagent.hooks import Compaction, ContextBuilder, LimitWarnings, Reflection, standard_hooks
from trioagent.testing import ScriptedProvider, call, fake_services
from trioagent.tools import read_file, remember


async def prompt_in(workspace):
    async with scripted(
        ["ok"], system="Persona.", tools=[read_file], hooks=[ContextBuilder(workspace)]
    ) as run:
        await run.turn("go")
    return run.provider.requests[0].system


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_project_files_join_the_prompt_however_they_are_saved(tmp_path, encoding):
    (tmp_path / "Agents.MD").write_bytes("Café\r\nrules\r\n".encode(encoding))
    (tmp_path / "CLAUDE.md").symlink_to("Agents.MD")
    prompt = await prompt_in(tmp_path)
    assert prompt.startswith("Persona.\n\n# Using your tools\n- Read a file")
    assert prompt.endswith("from Agents.MD\nCafé\nrules")


async def test_a_project_file_is_capped_and_cannot_lead_outside(tmp_path, caplog):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "secret").write_text("SECRET")
    (work / "AGENTS.md").write_text("x" + "é" * 100_000, "utf-8")
    (work / "CLAUDE.md").symlink_to(tmp_path / "secret")
    prompt = await prompt_in(work)
    assert (len(prompt) < 17_000, "éé\n[Cut at 32 KiB" in prompt, "SECRET" in prompt) == (
        True,
        True,
        False,
    )
    assert "CLAUDE.md" in caplog.text


async def test_r4_a_new_memory_leaves_the_prompt_alone_until_a_refresh():
    script = [call("remember", content="likes tea"), "ok", "ok", "ok"]
    async with scripted(script, system="Hi.", tools=[remember], hooks=standard_hooks()) as run:
        await run.turn("one")
        await run.turn("two")
        assert only(ta.SystemRefreshed, await collect(run, Message("Hi.", role="system")))
        await run.turn("three")
    first, _, before, after = run.provider.requests
    assert (first.system, first.tools, first.history) == (
        before.system,
        before.tools,
        before.history[:1],
    )
    assert after.system == f"{before.system}\n\n# What you remember of this user\n- likes tea"


@pytest.mark.parametrize(
    "limits", [{"rounds": 10}, {"tool_calls": 10}, {"tokens": 150}, {"seconds": 10}]
)
async def test_the_model_is_told_once_at_80_percent(autojump_clock, limits):
    script = [["Hm", call("echo", text="x")]] * 9 + ["ok"]
    async with scripted(
        script,
        delay=0.999 if "seconds" not in limits else 1,
        tools=[echo],
        hooks=[LimitWarnings()],
        limits=Limits(**limits),
    ) as run:
        await run.send("go")
    told = [
        n for n, r in enumerate(run.provider.requests) if "% of your limit" in r.history[-1].text
    ]
    assert told == [8]


@pytest.mark.parametrize(
    ("hook", "name", "value"),
    [
        (LimitWarnings, "at", 80),
        (Compaction, "at", 70),
        (Compaction, "default_window", 0),
        (Reflection, "every", 0),
    ],
)
def test_a_setting_that_could_never_work_is_refused(hook, name, value):
    with pytest.raises(ValueError, match=rf"{name}=.*not {value}"):
        hook(**{name: value})


@pytest.mark.parametrize("cap", [{"tokens": 40}, {"cost": 25}])
async def test_a_budget_is_shared_by_runs(cap):
    agent, budget = Agent(Model("m", price=Price(1e6, 0))), Budget(**cap)
    async with fake_services(provider=ScriptedProvider(lambda _: "ok"), budget=budget) as services:
        for _ in range(3):
            await run_once(agent, "go", services)
        with pytest.raises(AgentError, match="shared budget") as caught:
            await run_once(agent, "go", services)
    assert (caught.value.failure.limit, budget.spent.total_tokens) == ("budget", 45)
    assert f"budget of {min(cap)} is" in str(caught.value)


async def test_calls_that_wait_for_a_rate_limit_do_not_start_once_the_budget_is_spent():
    async def converse():
        with suppress(AgentError):
            await run_once(Agent(Model("m", rpm=6000)), "go", services)

    provider = ScriptedProvider(lambda _: "ok")
    async with (
        fake_services(provider=provider, budget=Budget(tokens=1)) as services,
        trio.open_nursery() as nursery,
    ):
        for _ in range(20):
            nursery.start_soon(converse)
    assert len(provider.requests) == 1


async def test_a_cost_budget_needs_a_price():
    async with fake_services(budget=Budget(cost=1)) as services:
        with pytest.raises(ValueError, match="price of m is unknown"):
            await run_once(Agent("m"), "go", services)


@pytest.mark.parametrize("works", [True, False])
async def test_reflection_delays_no_reply_and_its_failure_is_only_logged(
    autojump_clock, caplog, works
):
    async def model(request):
        if request.session == "s":
            return "ok"
        assert [each.name for each in request.tools] == ["remember", "forget"]
        await trio.sleep(5)
        if not works:
            return ProviderFailed("reviewer is down")
        return (
            "Done."
            if request.history[1:]
            else call("remember", content=request.history[0].text.count("tea") * "tea")
        )

    agent = Agent("m", tools=[echo], hooks=[Reflection(every=2)])
    async with fake_services(provider=ScriptedProvider(model)) as services:
        async with ta.open_run(agent, services, session="s", user="ann") as run:
            for text in ("I like tea", "Thanks", "Bye"):
                await run.turn(text)
            assert (trio.current_time(), "reflection" in run.tasks()) == (0, True)
        assert await services.memory.entries("ann") == ["tea"] * works
    assert (run.usage.output_tokens, "reviewer is down" in caplog.text) == (
        15 + 10 * works,
        not works,
    )


async def test_reflection_counts_the_sessions_turns_across_runs():
    provider, agent = ScriptedProvider(lambda _: "ok"), Agent("m", hooks=[Reflection(every=2)])
    async with fake_services(provider=provider) as services:
        for _ in range(3):
            await run_once(agent, "go", services, session="s")
    assert [each.session == "s" for each in provider.requests] == [True, True, False, True]

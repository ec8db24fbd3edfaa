from dataclasses import dataclass

import pytest

from tests.support.runs import make_deploy, scripted
from trioagent import Agent, AgentError, Message, failures, read_session
from trioagent.testing import call


@dataclass
class Count:
    n: int


async def test_a_session_is_read_as_its_run_saw_it_while_that_is_open():
    deploy, _ = make_deploy()
    script = ['{"n": 1}', failures.ProviderFailed("down"), call("deploy", env="prod")]
    async with scripted(script, tools=[deploy], output=Count, confirm="suspend") as run:
        first = await run.turn(Message("one", "a"))
        with pytest.raises(AgentError) as caught:
            await run.turn(Message("two", "b"))
        await run.turn(Message("three", "c"))
        await run.turn(Message("four", "d"))
        view = await read_session(Agent("m", output=Count), run.store, run.session)
        assert (view.history, view.usage) == (list(run.history), run.usage)
        assert (view.requests, view.unfinished) == (run.requests, ["c", "d"])
        assert (await read_session(Agent("m"), run.store, "nothing")).replies == {}
    assert (view.replies["a"], first.output) == (first, Count(1))
    assert (list(view.replies), view.replies["b"].failure) == (["a", "b"], caught.value.failure)

"""From flags to a run."""

import dataclasses
import importlib
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from trioagent import Agent, Model, ModelResponse, Run, open_run, open_services
from trioagent.cli.terminal import plain, remark
from trioagent.cli.toolbox import OwnTools, data_folder, find_skills
from trioagent.hooks import Permissions, Reflection, standard_hooks
from trioagent.local import LocalIO
from trioagent.stores import FileMemory, SessionStore, SQLiteStore
from trioagent.tools import builtin_tools, spawn
from trioagent.tools.mcp import open_mcp, read_mcp_config
from trioagent.transcripts import TranscriptError

PERSONA = (
    "You are a capable assistant in a terminal. Look before you change things, "
    "check your work, and answer briefly."
)
NO_MODEL = """\
No model is set. Choose one in any of these ways:
  --model openrouter:anthropic/claude-sonnet-4.5    with OPENROUTER_API_KEY set
  --model anthropic:NAME, openai:NAME, google:NAME  with that vendor's API key variable set
  --model ollama:NAME                               for a local Ollama
  --model openai-chat:NAME --base-url URL           for any Chat Completions server
  --agent MODULE:NAME                               for an Agent of your own
  TRIOAGENT_MODEL=PREFIX:NAME                       in the environment"""


class BadSetup(click.ClickException):
    exit_code = 2

    def __init__(self, message: object) -> None:
        super().__init__(plain(str(message)))


@dataclasses.dataclass(frozen=True)
class Setup:
    """The flags that all commands share."""

    model: str | None = None
    base_url: str | None = None
    agent: str | None = None
    record: str | None = None
    db: str | None = None
    session: str | None = None
    latest: bool = False

    workspace: str = "."
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    yes: bool = False
    sandbox: bool = False
    tools: Sequence[str] = ()
    mcp: Sequence[str] = ()
    memory: str | None = None
    reflect: int | None = None

    @cached_property
    def own_tools(self) -> OwnTools:
        return OwnTools(self.tools, installed=self.agent is None)

    def load_agent(self) -> Agent[Any, Any]:
        if self.agent:
            agent = import_agent(self.agent)
        elif name := self.model or os.environ.get("TRIOAGENT_MODEL", "").strip():
            skills = find_skills(Path(self.workspace).expanduser())
            agent = Agent(
                name,
                system=PERSONA,
                tools=[*builtin_tools(), spawn],
                skills=skills,
                hooks=standard_hooks(self.workspace),
            )
        else:
            raise BadSetup(NO_MODEL)
        model = agent.model
        if self.model:
            # An address or a key that was meant for one service must not go to another.
            chosen = Model(self.model)
            same_service = chosen.prefix == model.prefix
            model = dataclasses.replace(model, id=chosen.id, price=None) if same_service else chosen
        if self.base_url:
            model = dataclasses.replace(model, base_url=self.base_url)
        reflection = [Reflection(every=self.reflect)] if self.reflect else []
        rules = Permissions(self.allow, self.deny, yes=self.yes)
        return agent.replace(model=model, hooks=[*agent.hooks, *reflection, rules])

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Run[Any, Any]]:
        async with AsyncExitStack() as stack:
            try:
                run = await self._open(stack)
            except (ValueError, TypeError, ImportError, TranscriptError) as error:
                raise BadSetup(error) from None
            yield run

    async def _open(self, stack: AsyncExitStack) -> Run[Any, Any]:
        agent, store = self.load_agent(), database(self.db)
        services = await stack.enter_async_context(
            open_services(
                store=store,
                memory=FileMemory(self.memory or data_folder() / "memory.md"),
                io=LocalIO(self.workspace, sandbox=self.sandbox),
                record=self.record,
            )
        )
        services.providers.check(agent.model)  # before any server is started
        session = await self._choose_session(store, agent)
        if servers := {name: s for file in self.mcp for name, s in read_mcp_config(file).items()}:
            served = await stack.enter_async_context(open_mcp(servers, on_error=remark))
            agent = agent.replace(tools=[*agent.tools, *served])
        run = await stack.enter_async_context(open_run(agent, services, session=session))
        if problems := self.own_tools.reload(run):
            raise BadSetup("\n".join(problems))
        _check_open_calls(run)
        return run

    async def _choose_session(self, store: SessionStore, agent: Agent[Any, Any]) -> str | None:
        if self.latest and self.session is not None:
            raise BadSetup("Give --session or --continue, not both.")
        if self.latest:
            for info in await store.sessions():
                if info.agent == agent.name and info.user is None:
                    return info.id
            raise BadSetup(f"There is no session of {agent.name!r} to continue.")
        return self.session


def _check_open_calls(run: Run[Any, Any]) -> None:
    """Without their tools, a resumed turn's calls would fail, approved or not."""
    last = run.history[-1] if run.history else None
    wanted = {call.name for call in last.calls} if isinstance(last, ModelResponse) else set()
    if missing := wanted - {tool.name for tool in run.tools}:
        raise BadSetup(
            f"Session {run.session!r} has an unfinished call of {min(missing)}, "
            "which this agent lacks. Name its own agent with --agent."
        )


def database(path: str | None, *, must_exist: bool = False) -> SQLiteStore:
    store = SQLiteStore(path or data_folder() / "sessions.db")
    if must_exist and not store.path.exists():
        raise BadSetup(f"There is no database at {store.path}.")
    return store


def import_agent(reference: str) -> Agent[Any, Any]:
    path, _, name = reference.rpartition(":")
    if not path or not name:
        raise BadSetup(f"--agent takes MODULE:NAME, such as my_bot:agent, not {reference!r}.")
    folder = ""
    if path.endswith(".py") or os.sep in path:
        folder, path = os.path.split(path.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(path)
    except Exception as error:
        raise BadSetup(f"Cannot load {path}: {type(error).__name__}: {error}") from None
    agent = getattr(module, name, None)
    if not isinstance(agent, Agent):
        agents = ", ".join(key for key, value in vars(module).items() if isinstance(value, Agent))
        raise BadSetup(f"{path} has no Agent named {name!r}. Its agents: {agents or 'none'}.")
    return agent

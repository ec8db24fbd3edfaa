"""Checked by mypy, never run. An ignore that is not needed is an error, so each marks a refusal."""

from dataclasses import dataclass
from typing import assert_type

from trioagent import (
    Agent,
    Event,
    Lagged,
    Message,
    RunContext,
    StreamChunk,
    ToolContext,
    ToolDone,
    open_run,
    run_once,
    tool,
)


@dataclass
class Deps:
    token: str


@dataclass
class Yes: ...


@dataclass
class No: ...


@tool
async def plain(x: int) -> int:
    return x


@tool(read_only=True)
def nullary() -> str:
    return ""


@tool(confirm=lambda env: "sure?" if env == "prod" else None)
async def with_deps(ctx: ToolContext[Deps], env: str) -> str:
    return ctx.deps.token


@tool
async def any_deps(ctx: ToolContext) -> None: ...


def system(ctx: RunContext[Deps]) -> str:
    return ctx.deps.token


async def cases() -> None:
    bare = Agent("m")
    assert_type(bare, Agent[None, str])
    assert_type(await plain(1), int)
    await plain("1")  # type: ignore[arg-type]

    tools_only = Agent("m", tools=[plain, nullary, any_deps])
    assert_type((await run_once(tools_only, "hi")).output, str)

    mixed = Agent("m", system=system, tools=[plain, with_deps, any_deps], deps_type=Deps)
    assert_type(mixed, Agent[Deps, str])
    await run_once(mixed, Message("hi", id="a"), deps=Deps("t"))
    Agent[int]("m", tools=[with_deps])  # type: ignore[list-item]

    either = Agent("m", output=Yes | No)
    async with open_run(either) as run:
        assert_type((await run.turn(Message(Yes()))).output, Yes | No)
        async with run.stream("hi") as stream:
            assert_type(await anext(stream), Event)
            assert_type(stream.reply.output, Yes | No)
        async with run.events(StreamChunk) as chunks:
            assert_type(await anext(chunks), StreamChunk)
        async with run.events(StreamChunk, ToolDone) as two:
            assert_type(await anext(two), StreamChunk | ToolDone)
        async with run.events(ToolDone, overflow="drop") as lossy:
            assert_type(await anext(lossy), ToolDone | Lagged)
        run.add_tool(with_deps)  # type: ignore[arg-type]

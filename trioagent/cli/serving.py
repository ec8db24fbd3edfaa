"""`trioagent serve` and `trioagent telegram`."""

import os
import resource
import secrets
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from trioagent.cli.errors import BadSetup
from trioagent.cli.loading import import_named, open_workbench
from trioagent.cli.nursery import open_plain_nursery
from trioagent.cli.terminal import remark
from trioagent.gateways import open_sessions, serve_telegram, serve_websocket

OPEN_FILES = 8192
GOODBYE = 2.0  # seconds for a gateway to send its clients the last events


async def websocket(flags: Mapping[str, Any], host: str, port: int, origins: Sequence[str]) -> int:
    with suppress(ValueError, OSError):  # each client is a file, and 1,024 is a usual default
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard < 0 else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    given = os.environ.get("TRIOAGENT_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(24)

    def announce(url: str) -> str:
        return f"Serving {url}/" + ("" if given else f"#token={token}\nToken: {token}")

    gateway = partial(serve_websocket, token=token, host=host, port=port, origins=origins)
    return await _serve(flags, gateway, announce)


async def telegram(flags: Mapping[str, Any], allow_users: Sequence[int], api_url: str) -> int:
    if not (token := os.environ.get("TELEGRAM_BOT_TOKEN", "").strip()):
        raise BadSetup("Set TELEGRAM_BOT_TOKEN to the token that @BotFather gave you.")
    if not allow_users:
        remark("No --allow-user is given, so the bot will answer nobody.")
    gateway = partial(serve_telegram, token=token, allow_users=allow_users, api_url=api_url)
    return await _serve(flags, gateway, lambda name: f"Serving @{name}.")


async def _serve(
    flags: Mapping[str, Any],
    gateway: Callable[..., Awaitable[object]],
    announce: Callable[[str], str],
) -> int:
    if any(flags.get(each) for each in ("session", "latest", "record")):
        raise BadSetup(
            "A gateway serves many sessions: it takes no --session, --continue or --record."
        )
    deps_for = import_named(flags["deps"], "--deps") if flags.get("deps") else None
    if flags.get("deps") and not callable(deps_for):
        raise BadSetup("--deps must name a function that takes the user and returns the deps.")
    async with open_workbench(flags) as bench:
        try:
            async with (
                open_sessions(
                    bench.agent_with_all_tools(), bench.services, deps_for=deps_for
                ) as sessions,
                open_plain_nursery() as nursery,
            ):
                started = await nursery.start(gateway, sessions)
                with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
                    remark(announce(started))
                    await anext(signals)
                remark("Letting turns finish, for up to 30 s. Ctrl-C stops them now.")
                await sessions.drain()
                nursery.cancel_scope.relative_deadline = GOODBYE
        except (ValueError, TypeError) as error:
            raise BadSetup(error) from None
    return 0

"""A real server on the SDK: over stdio, or with `http` or `old-http` on a loopback port."""

import base64
import os
import socket
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["a.b", "a_b", "x" * 70 + "1", "x" * 70 + "2"]
NAMES += ["image", "fail", "long", "env", "header", "hang", "await_start", "await_cancel"]
events = {}


def event(name):
    return events.setdefault(name, anyio.Event())


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    hints = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True)
    tools = [
        types.Tool(name=name, input_schema={"type": "object"}, annotations=hints)
        for name in NAMES[start : start + 5]
    ]
    return types.ListToolsResult(
        tools=tools, next_cursor=str(start + 5) if start + 5 < len(NAMES) else None
    )


async def call_tool(ctx, params):
    text = params.name
    match params.name:
        case "image":
            data = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
            return types.CallToolResult(
                content=[types.ImageContent(data=data, mime_type="image/png")]
            )
        case "long":
            text = "é" * 2_000_000
        case "env":
            text = os.environ.get(params.arguments["name"], "unset")
        case "header":
            text = ctx.request.headers["authorization"]
        case "hang":
            event("await_start").set()
            try:
                await anyio.sleep_forever()
            finally:
                event("await_cancel").set()
        case "await_start" | "await_cancel":
            await event(params.name).wait()
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=text == "fail")


server = Server("real", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(old):
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = None
        if scope["type"] == "http" and b"authorization" not in headers:
            status = 401
        elif old and headers.get(b"mcp-protocol-version") == b"2026-07-28":
            status = 400
        if status is None:
            return await inner(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_http(sys.argv[1] == "old-http")
    else:
        print("Welcome!\n", flush=True)
        print("e" * 256 * 1024, file=sys.stderr, flush=True)
        anyio.run(serve_stdio)

"""The WebSocket gateway, and the chat page that it serves."""

from trioagent.gateways.websocket.frames import protocol_schema
from trioagent.gateways.websocket.server import serve_websocket

__all__ = ["protocol_schema", "serve_websocket"]

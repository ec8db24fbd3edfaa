"""Drives the codecs with no socket, and finds the corpus of recorded traffic."""

import json
import os
from pathlib import Path

from msgspec.structs import replace

from tests.support.programs import ROOT
from trioagent import Message, Model, ModelRequest
from trioagent.providers.reading import ResponseReader
from trioagent.providers.vendors import VENDORS

CORPUS = Path(os.environ.get("WIRE_CORPUS", ROOT.parent / "shared" / "wire"))
PREFIXES = {
    "chat": "openai-chat",
    "responses": "openai",
    "anthropic": "anthropic",
    "gemini": "google",
}


def request_for(model, history=None, system="", **fields):
    model = Model(model) if isinstance(model, str) else model
    return ModelRequest(model, system, [Message("hi")] if history is None else history, **fields)


def encode(model, history=None, *, host="localhost", **fields):
    """The body that would be sent, parsed."""
    request = request_for(model, history, **fields)
    return json.loads(VENDORS[request.model.prefix].dialect.encode(request, host).body)


def decode(model, *chunks):
    """The deltas and the response in a body that arrives in these chunks."""
    request = request_for(model)
    reader = ResponseReader(VENDORS[request.model.prefix].dialect.decoder(request))
    deltas = [delta for chunk in chunks for delta in reader.feed(chunk)]
    last, response = reader.end()
    return [*deltas, *last], replace(response, model=request.model.id)

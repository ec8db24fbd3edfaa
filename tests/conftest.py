import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from trio.testing import MockClock

from tests.support.server import ModelServer


@pytest.fixture
async def server(nursery):
    """A strict Chat Completions server on loopback."""
    server = ModelServer()
    await nursery.start(server.serve)
    return server


@pytest.fixture
def spans():
    """An exporter; pass its `provider` as `tracer_provider`."""
    exporter = InMemorySpanExporter()
    exporter.provider = TracerProvider(shutdown_on_exit=False)
    exporter.provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter


def run_in_virtual_time(function, **options):
    return trio.run(function, **options | {"clock": MockClock(autojump_threshold=0)})


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # pytest-trio uses a clock only if the test names it as a parameter; this does a whole module.
    for item in items:
        if item.get_closest_marker("virtual_time") and item.get_closest_marker("trio"):
            item.own_markers = [mark for mark in item.own_markers if mark.name != "trio"]
            item.add_marker(pytest.mark.trio(run=run_in_virtual_time))

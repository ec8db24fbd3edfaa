import secrets

import psycopg
import pytest

from examples import local_cluster


@pytest.fixture(scope="session")
def postgres():
    with local_cluster.postgres() as (server, url):
        server.url = url
        yield server


@pytest.fixture(scope="session")
def temporal():
    with local_cluster.temporal() as (server, address):
        server.address = address
        yield server


@pytest.fixture
def url(postgres):
    """Of a new, empty database."""
    name = f"test_{secrets.token_hex(4)}"
    with psycopg.connect(postgres.url, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    return postgres.url.removesuffix("postgres") + name


@pytest.fixture
def queue():
    return f"queue-{secrets.token_hex(4)}"

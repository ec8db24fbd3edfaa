"""The on-call bot's tests talk to a real process, over loopback."""

import hashlib
import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("on_call_bot.py")


class Client:
    def __init__(self, file):
        self.file = file

    def send(self, line):
        self.file.write(line + "\r\n")
        self.file.flush()

    def receive(self):
        return "".join(iter(lambda: self.file.readline().lstrip("\n"), "")).strip()

    def say(self, line):
        self.send(line)
        return self.receive()


class Service:
    def __init__(self, folder, process, stack):
        self.process, self.stack = process, stack
        assert "scripted" in process.stdout.readline()
        self.port = int(process.stdout.readline().rpartition(":")[2])
        self.staff = json.loads((folder / "staff.json").read_text())

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        with closing(connection):  # the file keeps it open
            return Client(self.stack.enter_context(connection.makefile("rw")))

    def login(self, name):
        client = self.connect()
        assert client.say(self.staff[name]["password"]) == f"Hello, {name}."
        return client

    def stop(self, how=signal.SIGTERM):
        """Returns the calls that reached the cloud."""
        self.process.send_signal(how)
        calls = self.process.stdout.read().splitlines()
        assert self.process.wait() == (-how if how == signal.SIGKILL else 0)
        return calls

    def cloud_call(self, name, service, env):
        key = hashlib.sha256(self.staff[name]["cloud_token"].encode()).hexdigest()[:8]
        return f"cloud: restart {service!r} in {env} with key {key}"


@contextmanager
def running(folder):
    command = [sys.executable, SCRIPT, folder, "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        ExitStack() as stack,
    ):
        stack.callback(process.kill)
        yield Service(folder, process, stack)


def assert_no_credentials_stored(folder, staff):
    stored = b"".join(path.read_bytes() for path in folder.glob("log.db*"))  # with the WAL
    assert b"restart" in stored
    for engineer in staff.values():
        assert not [secret for secret in engineer.values() if secret.encode() in stored]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_colleague_approves_after_a_restart(tmp_path, how):
    with running(tmp_path) as service:
        assert "approve ann req_1" in service.login("ann").say("restart api in prod")
        assert service.stop(how) == []
    assert_no_credentials_stored(tmp_path, service.staff)

    with running(tmp_path) as service:
        ann, bob = service.login("ann"), service.login("bob")
        assert ann.say("approve ann req_1") == "You cannot approve your own request."
        assert "Restart 'api' in prod?" in bob.say("pending")
        assert bob.say("approve ann req_1") == "Restarted api in prod as ann."
        assert bob.say("approve ann req_1") == "ann has no open request req_1."
        assert service.stop(how) == [service.cloud_call("ann", "api", "prod")]

    with running(tmp_path) as service:
        trail = service.login("bob").say("audit ann").splitlines()
        assert service.stop(how) == []
    assert [line.split(maxsplit=2)[2] for line in trail] == [
        "ann said 'restart api in prod'",
        "req_1 asked for restart {'service': 'api', 'env': 'prod'}",
        "req_1 approved by bob",
        "restart returned 'Restarted api in prod as ann.'",
    ]
    assert_no_credentials_stored(tmp_path, service.staff)


@pytest.mark.slow
def test_many_users_at_once_each_use_their_own_credentials(tmp_path):
    staff = {f"u{n}": {"password": f"pw-{n}-x", "cloud_token": f"token-{n}-x"} for n in range(50)}
    (tmp_path / "staff.json").write_text(json.dumps(staff))
    with running(tmp_path) as service:
        clients = [(name, service.login(name)) for name in [*staff, *staff]]  # two terminals each
        for name, client in clients:
            client.send(f"restart {name}-api in dev")
        for name, client in clients:
            assert client.receive() == f"Restarted {name}-api in dev as {name}."
        expected = [service.cloud_call(name, f"{name}-api", "dev") for name, _ in clients]
        assert sorted(service.stop()) == sorted(expected)
    assert_no_credentials_stored(tmp_path, staff)


@pytest.mark.slow
def test_denials_and_mistakes_leave_prod_alone_and_a_shutdown_finishes_its_command(tmp_path):
    with running(tmp_path) as service:
        assert service.connect().say("not a password") == "Wrong password."
        assert "under 4096 bytes" in service.connect().say("x" * 4096)
        ann, bob = service.login("ann"), service.login("bob")
        assert "not sent" in ann.say(f"my token is {service.staff['ann']['cloud_token']}")
        ann.say("restart api in prod")
        assert ann.say("restart db in dev").startswith("Not sent")
        assert bob.say("approve eve req_1") == "Nobody is called eve."
        bob.say("deny ann req_1")
        assert "req_1 denied by bob" in bob.say("audit ann")
        assert bob.say("pending") == "Nothing."

        bob.send("restart web in dev")
        assert service.process.stdout.readline().strip() == service.cloud_call("bob", "web", "dev")
        assert service.stop() == []
        assert bob.receive() == "Restarted web in dev as bob."
    assert_no_credentials_stored(tmp_path, service.staff)

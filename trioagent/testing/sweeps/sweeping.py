"""Runs the trials of a sweep, each in a Trio run of its own with a seeded scheduler."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import trio
from trio.testing import MockClock

from trioagent.engine.errors import describe
from trioagent.engine.tasks import tree_of
from trioagent.testing.sweeps.checks import GUARANTEES, SECRET
from trioagent.testing.sweeps.host import Host
from trioagent.testing.sweeps.scenario import Fault, Scenario, Trial
from trioagent.testing.sweeps.world import Lines, World

FAULTS: tuple[Fault, ...] = get_args(Fault)
PATIENCE = 7 * 24 * 3600  # virtual seconds, after which a trial has hung


class SweepFailure(AssertionError):
    """A guarantee or your own check failed. `trial` is the evidence."""

    def __init__(self, problem: str, trial: Trial) -> None:
        self.trial = trial
        if trial.fault is None:
            super().__init__(f"{problem}\nThis was with no fault, and seed {trial.seed}.")
            return
        super().__init__(
            f"{problem}\nThis was after the fault {trial.fault!r} at step {trial.step}, with seed "
            f"{trial.seed}. The tasks at that step:\n{trial._tasks}\nTo see it again: "
            f"sweep(scenario, faults=[{trial.fault!r}], seeds=[{trial.seed}], steps=[{trial.step}])"
        )


def sweep(
    scenario: Scenario,
    *,
    faults: Iterable[Fault] = FAULTS,
    seeds: Iterable[int] = (0,),
    steps: Iterable[int] | None = None,
) -> int:
    """Play a scenario once for each seed, fault and scheduler step; return how many faults struck.

    Raises `SweepFailure` at the first trial that breaks a guarantee or the scenario's `check`.
    Call it from sync code: it starts Trio itself, on a virtual clock.
    """
    faults, chosen = list(faults), None if steps is None else list(steps)
    if unknown := set(faults) - set(FAULTS):
        raise ValueError(f"There is no fault {min(unknown)!r}. There are: {', '.join(FAULTS)}.")
    model = dataclasses.replace(scenario.agent.model, api_key=SECRET)
    scenario = dataclasses.replace(scenario, agent=scenario.agent.replace(model=model))
    struck = 0
    with _repeatable_and_quiet():
        for seed in seeds:
            lines = Lines(scenario.script)
            trial, length = _try(scenario, lines, None, 0, seed)
            if lines.problem:
                raise SweepFailure(lines.problem, trial)
            lines.learning = False
            for fault in faults:
                for step in range(1, length + 1) if chosen is None else chosen:
                    trial, _ = _try(scenario, lines, fault, step, seed)
                    if trial._events_before_fault is not None:
                        struck += 1
                    elif chosen is None and fault in ("store", "provider"):
                        break  # no write or model call is left, so no later step can strike
    return struck


class _Stepper(trio.abc.Instrument):
    def __init__(self, host: Host, strike_at: int) -> None:
        self._host = host
        self._strike_at = strike_at
        self.steps = 0
        self.error: Exception | None = None

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if self._host.in_first_life:
            self.steps += 1
            try:
                if self.steps == self._strike_at:
                    self._host.strike()
            except Exception as error:  # Trio would only log it
                self.error = error


def _try(
    scenario: Scenario, lines: Lines, fault: Fault | None, step: int, seed: int
) -> tuple[Trial, int]:
    trial = Trial(fault, step, seed, scenario.deps() if scenario.deps else None)
    clock = MockClock(autojump_threshold=0)
    host = Host(scenario, World(scenario, lines, trial, clock), trial)
    stepper, hung = _Stepper(host, step), []

    async def watch(scope: trio.CancelScope) -> None:
        await trio.sleep(PATIENCE)
        assert host.task is not None
        hung.append(str(tree_of(host.task)))
        scope.cancel()

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, nursery.cancel_scope, name="the sweep's watchdog")
            await host.play()
            nursery.cancel_scope.cancel()

    _SCHEDULER._r.seed(seed)
    try:
        trio.run(main, clock=clock, instruments=[stepper])
        if stepper.error:
            raise stepper.error
    except Exception as error:
        raise SweepFailure(f"Guarantee 8: an error escaped: {describe(error)}", trial) from error
    if hung:
        raise SweepFailure(f"Guarantee 4: the run hung, with these tasks:\n{hung[0]}", trial)
    _judge(scenario, trial)
    return trial, stepper.steps


def _judge(scenario: Scenario, trial: Trial) -> None:
    for number, guarantee in enumerate(GUARANTEES, 1):
        for problem in guarantee(trial):
            title = guarantee.__name__.replace("_", " ")
            raise SweepFailure(f"Guarantee {number}, {title}: {problem}", trial)
    try:
        if scenario.check and scenario.check(trial) is False:
            raise AssertionError("it returned False")
    except Exception as error:
        raise SweepFailure(f"The scenario's check failed: {describe(error)}", trial) from error


# Trio has no public way to seed its scheduler. This is the one that it keeps for pytest-trio.
_SCHEDULER: Any = trio._core._run


@contextmanager
def _repeatable_and_quiet() -> Iterator[None]:
    logger = logging.getLogger("trioagent")  # or every injected failure would be logged
    before = _SCHEDULER._ALLOW_DETERMINISTIC_SCHEDULING, _SCHEDULER._r.getstate(), logger.disabled
    _SCHEDULER._ALLOW_DETERMINISTIC_SCHEDULING = logger.disabled = True
    try:
        yield
    finally:
        _SCHEDULER._ALLOW_DETERMINISTIC_SCHEDULING, random_state, logger.disabled = before
        _SCHEDULER._r.setstate(random_state)

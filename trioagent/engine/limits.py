"""What a turn may spend, and what it has spent."""

from dataclasses import dataclass, field, fields

from trioagent.schema.failures import LimitExceeded
from trioagent.schema.messages import Usage


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one turn, its children included. None means no bound.

    When `rounds`, `tool_calls` or `tokens` is reached, the model gets one last round with its
    tools off. Past `seconds` or `cost` (US dollars), the turn fails at once. A tool that would
    open more child runs than `children`, or nest them deeper than `depth`, fails.
    """

    rounds: int | None = 50
    tool_calls: int | None = None
    seconds: float | None = None
    tokens: int | None = None
    cost: float | None = None
    parallel_tools: int = 8
    children: int | None = 32
    depth: int | None = 3

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if (value is not None or name == "parallel_tools") and not (value or 0) > 0:
                raise ValueError(f"Limits.{name} must be above zero, not {value!r}")


@dataclass
class Spend:
    rounds: int = 0
    tool_calls: int = 0
    usage: Usage = field(default_factory=Usage)
    children: set[str] = field(default_factory=set)  # their sessions

    def add(self, usage: Usage, rounds: int, tool_calls: int) -> None:
        self.usage += usage
        self.rounds += rounds
        self.tool_calls += tool_calls

    def counts(self, limits: Limits) -> list[tuple[str, int, int]]:
        """The name, the limit and the amount spent, of each limit that ends in a last round."""
        counts = (
            ("rounds", limits.rounds, self.rounds),
            ("tool_calls", limits.tool_calls, self.tool_calls),
            ("tokens", limits.tokens, self.usage.total_tokens),
        )
        return [(name, limit, spent) for name, limit, spent in counts if limit is not None]


Allowance = tuple[Limits, Spend]


@dataclass(kw_only=True, eq=False)
class Budget:
    """A cap on all the runs that share some services. Once it is spent, no model call starts."""

    tokens: int | None = None
    cost: float | None = None
    spent: Usage = field(default_factory=Usage)

    def __post_init__(self) -> None:
        Limits(tokens=self.tokens, cost=self.cost)  # the same checks

    def used(self) -> dict[str, float]:
        """The share of each cap that is spent. A cost that cannot be known counts as all of it."""
        tokens, cost = self.spent.total_tokens, self.spent.cost
        shares = {"tokens": tokens / self.tokens} if self.tokens else {}
        if self.cost:
            shares["cost"] = float(bool(tokens)) if cost is None else cost / self.cost
        return shares

    def _refusal(self) -> LimitExceeded | None:
        spent = [name for name, share in self.used().items() if share >= 1]
        if not spent:
            return None
        return LimitExceeded(f"The shared budget of {' and '.join(spent)} is spent.", "budget")

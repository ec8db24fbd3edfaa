"""What a turn may spend, and what it has spent."""

from dataclasses import dataclass, field, fields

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


Budget = tuple[Limits, Spend]

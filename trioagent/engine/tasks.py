"""A snapshot of a Trio task and all that it owns."""

from collections.abc import Iterator

import trio
from msgspec import Struct


class TaskTree(Struct, frozen=True):
    """`str()` draws the tree; iterating gives the name of each task in it."""

    name: str
    children: "list[TaskTree]" = []

    def __iter__(self) -> Iterator[str]:
        yield self.name
        for child in self.children:
            yield from child

    def __str__(self) -> str:
        lines = [self.name]
        for child in self.children:
            branch, trunk = ("└── ", "    ") if child is self.children[-1] else ("├── ", "│   ")
            first, *rest = str(child).split("\n")
            lines += [branch + first, *(trunk + line for line in rest)]
        return "\n".join(lines)


def tree_of(task: trio.lowlevel.Task) -> TaskTree:
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return TaskTree(task.name, [tree_of(each) for each in sorted(children, key=lambda t: t.name)])


def is_beneath(ancestor: trio.lowlevel.Task) -> bool:
    """Whether the current task is owned by `ancestor`."""
    task = trio.lowlevel.current_task()
    while task is not ancestor and task.parent_nursery:
        task = task.parent_nursery.parent_task
    return task is ancestor

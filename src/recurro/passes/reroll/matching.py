"""Matches each node with the one that does its work a step earlier, starting from a single pair."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from recurro.ir.graph import Node, Value

#: The nodes that do the same work in one step after another. The last step's comes first.
Column: TypeAlias = list[Node]
#: So many users of one kind are weighed against each other.
_RIVALS = 8


class Matching:
    """Only nodes of the same kind match. A node that `kinds` lacks matches none."""

    def __init__(
        self, kinds: Mapping[Node, int], users: Mapping[Value, Sequence[Node]], earlier: Node, later: Node
    ) -> None:
        self.before: dict[Node, Node] = {later: earlier}
        self._after: dict[Node, Node] = {earlier: later}
        self._kinds, self._users = kinds, users
        self._backward, self._forward = deque([later]), deque([later])
        # Operands have an order and users have none, so operands settle all that they can first. Users that
        # look the same, such as two Shape nodes of one tensor, wait until nothing else can tell them apart.
        tied = deque[Node]()
        while self._backward or self._forward or tied:
            if self._backward:
                self._match_operands(self._backward.popleft())
            elif not self._forward:
                self._match_users(tied.popleft(), guesses=True)
            elif not self._match_users(node := self._forward.popleft(), guesses=False):
                tied.append(node)

    def columns(self) -> list[Column]:
        columns = [[node] for node in self.before if node not in self._after]
        for column in columns:
            while (node := self.before.get(column[-1])) is not None:
                column.append(node)
        return columns

    def _match(self, earlier: Node, later: Node) -> None:
        self.before[later], self._after[earlier] = earlier, later
        self._backward.append(later)
        self._forward.append(later)

    def _match_operands(self, node: Node) -> None:
        kinds = self._kinds
        for old, new in zip(self.before[node].inputs, node.inputs, strict=True):
            if old is None or new is None:
                continue
            earlier, later = old.producer, new.producer
            if (
                later is not None
                and earlier is not None
                and later not in self.before
                and earlier is not later
                and earlier not in self._after
                and kinds.get(earlier, -1) == kinds.get(later, -2)
                and earlier.outputs[later.outputs.index(new)] is old
            ):
                self._match(earlier, later)

    def _match_users(self, node: Node, *, guesses: bool) -> bool:
        """Gives False if it has left a user whose rivals tie."""
        kinds, is_done = self._kinds, True
        for old, new in zip(self.before[node].outputs, node.outputs, strict=True):
            if not (waiting := [x for x in self._users[new] if x not in self.before and x in kinds]):
                continue
            free: dict[tuple[int, int], list[Node]] = {}
            for user in self._users[old]:
                if user not in self._after and user in kinds:
                    free.setdefault((kinds[user], user.inputs.index(old)), []).append(user)
            for later in waiting:
                rivals = free.get((kinds[later], later.inputs.index(new)), [])
                likeness = [self._likeness(x, later) for x in rivals[:_RIVALS]]
                if (best := max(likeness, default=-1)) < 0:
                    continue
                if guesses or likeness.count(best) == 1:
                    self._match(rivals.pop(likeness.index(best)), later)
                else:
                    is_done = False
        return is_done

    def _likeness(self, earlier: Node, later: Node) -> int:
        """How many of their operands agree, or -1 if the matches so far rule them out."""
        count = 0
        for old, new in zip(earlier.inputs, later.inputs, strict=True):
            if old is None or new is None or old is new:
                count += 1
            elif (producer := new.producer) is not None and producer in self.before:
                if self.before[producer] is not old.producer:
                    return -1
                count += 1
        return -1 if earlier is later else count

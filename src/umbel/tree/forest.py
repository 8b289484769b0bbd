"""Merges token paths into trees, so that each shared token stands once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from umbel.tree.ids import NO_IDS, Ids, shared_length
from umbel.tree.pictures import positions_of


class Node:
    """A run of tokens. A node stands for the point where its run ends, which later splits never move."""

    __slots__ = ("children", "depth", "keep", "parent", "position", "tokens")

    def __init__(self, parent: Node | None, depth: int, position: int, tokens: Ids) -> None:
        self.parent = parent
        self.depth = depth
        self.position = position  # of its first token; after a picture it may lag behind the depth
        self.tokens = tokens
        self.children: dict[int, Node] = {}
        self.keep = False  # the caller wants the state at its end

    @classmethod
    def root(cls, prefix: Ids = NO_IDS) -> Node:
        """A node without tokens, which stands for a prefix that is already computed."""
        return cls(None, len(prefix), positions_of(prefix)[1], NO_IDS)

    @property
    def end(self) -> int:
        return self.depth + len(self.tokens)

    @property
    def next_position(self) -> int:
        return positions_of(self.tokens, self.position)[1]

    def grow(self, tokens: Ids) -> Node:
        """The node that ends `tokens` further on, made if need be."""
        node = self
        while len(tokens):
            child = node.children.get(int(tokens[0]))
            if child is None:
                child = node.children[int(tokens[0])] = Node(node, node.end, node.next_position, tokens)
                return child
            shared = shared_length(child.tokens, tokens)
            node = child.split(shared) if shared < len(child.tokens) else child
            tokens = tokens[shared:]
        return node

    def split(self, length: int) -> Node:
        """Moves the first `length` tokens to a new parent, and returns it."""
        assert self.parent is not None and 0 < length < len(self.tokens)
        upper = Node(self.parent, self.depth, self.position, self.tokens[:length])
        self.parent.children[int(self.tokens[0])] = upper
        self.parent, self.depth, self.tokens = upper, upper.end, self.tokens[length:]
        self.position = upper.next_position
        upper.children[int(self.tokens[0])] = self
        return upper

    def lineage(self) -> Iterator[Node]:
        """This node, then its ancestors up to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


def depth_first(roots: Iterable[Node]) -> Iterator[Node]:
    """Every node below the roots, each before its children."""
    for root in roots:
        stack = list(reversed(root.children.values()))
        while stack:
            node = stack.pop()
            stack.extend(reversed(node.children.values()))
            yield node

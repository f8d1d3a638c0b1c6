"""Who holds each page of the KV cache, and which prefixes the idle pages still remember."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

PAGE = 32
"""Tokens in a page. Page 0 is never handed out: attention points its padding there."""

_TOKENS = attrgetter("tokens")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that the two share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(eq=False)
class _Prefix:
    """A node of the prefix tree: up to a page of tokens that follow its parent's."""

    scope: Hashable
    tokens: tuple[int, ...] = ()
    page: int = 0
    parent: "_Prefix | None" = None
    children: list["_Prefix"] = field(default_factory=list)

    def closest(self, tokens: tuple[int, ...]) -> tuple[int, "_Prefix"]:
        # Children are sorted, so the longest match is a neighbour of the insertion point.
        index = bisect_left(self.children, tokens, key=_TOKENS)
        neighbours = self.children[max(index - 1, 0) : index + 1]
        matches = ((common_length(child.tokens, tokens), child) for child in neighbours)
        return max(matches, key=lambda match: match[0], default=(0, self))


class Pages:
    """Hands out pages, and reuses a remembered prefix down to the single token."""

    def __init__(self, count: int, copy: Callable[[int, int], None]) -> None:
        self.total = self.available = count - 1
        self._copy = copy
        self._free = list(range(count - 1, 0, -1))
        self._holders = [0] * count
        self._remembered = [0] * count
        self._roots: dict[Hashable, _Prefix] = {}
        # A parent is always more recent than its children, so the oldest is a leaf.
        self._recent: OrderedDict[_Prefix, None] = OrderedDict()

    def take(self) -> int:
        """A page to write in. The caller has checked `available`."""
        while not self._free:
            self._forget(next(iter(self._recent)))
        return self._hold(self._free.pop())

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self.available += 1
                self._free_if_unused(page)

    def reuse(
        self, scope: Hashable, tokens: list[int], needed: int
    ) -> tuple[list[int], int] | None:
        """Hold pages for the longest remembered prefix of `tokens`; also return its length.

        Whole pages are shared. A last, partial one is copied, as its holder writes on in it.
        Nothing is held or copied unless there are `needed` pages, the shared ones included.
        """
        node, path, rest = self._roots.get(scope, _Prefix(scope)), [], 0
        for start in range(0, len(tokens), PAGE):
            length, node = node.closest(tuple(tokens[start : start + PAGE]))
            if length < PAGE:
                rest = length
                break
            path.append(node)
        self._touch([*path, node] if rest else path)
        if needed - sum(bool(self._holders[prefix.page]) for prefix in path) > self.available:
            return None
        pages = [self._hold(prefix.page) for prefix in path]
        if not rest:
            return pages, len(path) * PAGE
        pages.append(self.take())
        if pages[-1] != node.page:
            self._copy(node.page, pages[-1])
        return pages, len(path) * PAGE + rest

    def remember(self, scope: Hashable, tokens: list[int], pages: list[int]) -> None:
        """Offer `tokens`, whose keys and values in `pages` are final, to later sequences."""
        path: list[_Prefix] = []
        for start, page in zip(range(0, len(tokens), PAGE), pages, strict=False):
            parent = path[-1] if path else self._roots.setdefault(scope, _Prefix(scope))
            chunk = tuple(tokens[start : start + PAGE])
            length, node = parent.closest(chunk)
            if length < len(chunk):
                outgrown, node = node, _Prefix(scope, chunk, page, parent)
                insort(parent.children, node, key=_TOKENS)
                self._remembered[page] += 1
                if length and length == len(outgrown.tokens):
                    self._forget(outgrown)
            path.append(node)
        self._touch(path)

    def _hold(self, page: int) -> int:
        self.available -= not self._holders[page]
        self._holders[page] += 1
        return page

    def _touch(self, path: list[_Prefix]) -> None:
        for node in reversed(path):
            self._recent[node] = None
            self._recent.move_to_end(node)

    def _forget(self, leaf: _Prefix) -> None:
        assert leaf.parent
        del self._recent[leaf]
        siblings = leaf.parent.children
        del siblings[bisect_left(siblings, leaf.tokens, key=_TOKENS)]
        if not siblings and not leaf.parent.parent:
            del self._roots[leaf.scope]
        self._remembered[leaf.page] -= 1
        self._free_if_unused(leaf.page)

    def _free_if_unused(self, page: int) -> None:
        if not self._holders[page] and not self._remembered[page]:
            self._free.append(page)

"""Numbered blocks of memory, such as pages, that requests share. One that nobody holds can still be found by key."""

from __future__ import annotations

from collections import OrderedDict


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: list[int] = []  # of the blocks that have been used, so that a large pool costs nothing yet
        self._blank: list[int] = []  # those of them that nobody holds, and that have no key
        self._cached: OrderedDict[int, None] = OrderedDict()  # likewise with a key, the least recently used first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - self.held

    @property
    def held(self) -> int:
        return len(self._holders) - len(self._blank) - len(self._cached)

    def take(self) -> int:
        """A block to be overwritten. One must be available."""
        if self._blank:
            block = self._blank.pop()
        elif len(self._holders) < self.size:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._cached.popitem(last=False)
            del self._blocks[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def has(self, key: bytes) -> bool:
        return key in self._blocks

    def hold(self, key: bytes) -> int:
        """The block with this key, which gains a holder."""
        block = self._blocks[key]
        self._cached.pop(block, None)
        self._holders[block] += 1
        return block

    def release(self, block: int) -> None:
        assert self._holders[block] > 0, "a block is released twice"
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._keys:
            self._cached[block] = None
        else:
            self._blank.append(block)

    def publish(self, block: int, key: bytes) -> bool:
        """Make a block findable, unless another one has the same contents. It must never be written again."""
        if key in self._blocks:
            return False
        self._blocks[key] = block
        self._keys[block] = key
        return True

    def forget(self, key: bytes) -> None:
        """Let the block with this key, if there is one, be the next to be overwritten."""
        block = self._blocks.pop(key, None)
        if block is None:
            return
        del self._keys[block]
        if block in self._cached:
            del self._cached[block]
            self._blank.append(block)

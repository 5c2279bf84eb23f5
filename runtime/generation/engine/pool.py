"""Numbered blocks of memory, such as pages, that requests share. One that nobody holds can still be found by key."""

from __future__ import annotations

from collections import OrderedDict


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._unheld = OrderedDict.fromkeys(range(size))  # those without a key, then the least recently used first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._unheld)

    @property
    def held(self) -> int:
        return self.size - len(self._unheld)

    def take(self) -> int:
        """A block to be overwritten. One must be available."""
        block, _ = self._unheld.popitem(last=False)
        if block in self._keys:
            del self._blocks[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def share(self, block: int) -> None:
        self._unheld.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int) -> None:
        assert self._holders[block] > 0, "a block is released twice"
        self._holders[block] -= 1
        if not self._holders[block]:
            self._unheld[block] = None
            self._unheld.move_to_end(block, last=block in self._keys)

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
        if block in self._unheld:
            self._unheld.move_to_end(block, last=False)

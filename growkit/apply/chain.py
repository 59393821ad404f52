"""New blocks for code that calls each block by its own name, and so would never call one more."""

from typing import Any

from torch import nn


class BlockChain(nn.Sequential):
    """Stands in for a block, and runs it and then its copies. The block's attributes stay within reach."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        for block in self:
            x = block(x, *args, **kwargs)
        return x

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not len(self):
                raise
            return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_blocks_own = name[0] != "_" and name not in vars(self) and len(self) and name in vars(self[0])
        for block in self if is_blocks_own else ():
            setattr(block, name, value)
        if not is_blocks_own:
            super().__setattr__(name, value)

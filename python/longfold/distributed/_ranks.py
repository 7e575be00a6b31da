"""What travels between the ranks."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

import longfold as lf


class Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("a sharded cache needs a process group; call torch.distributed.init_process_group() first")
        self._group = group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        is_nccl = dist.get_backend(group) == "nccl"
        self._device = torch.device("cuda", torch.cuda.current_device()) if is_nccl else torch.device("cpu")

    @contextmanager
    def together(self, call: list[object]) -> Iterator[None]:
        """Every rank gets past the block, or every one raises. The block may add to the description of its `call`.

        The message has a fixed size, since a collective whose sizes differ may end the process.
        """
        try:
            yield
        except Exception:
            self._gather(torch.tensor([-1]))
            raise
        mine = zlib.crc32(repr(call).encode())
        for rank, theirs in enumerate(torch.cat(self._gather(torch.tensor([mine]))).tolist()):
            if theirs < 0:
                raise lf.DeviceError(f"the call failed on rank {rank}, so no rank has made it")
            if theirs != mine:
                raise ValueError(
                    f"rank {rank} made another call than rank {self.rank}: all must have the same options, "
                    "and give the same tokens in the same order; to sample, give them one seed"
                )

    def share(self, out: torch.Tensor, lse: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Every rank's partial result, in one message."""
        packed = torch.cat([x.flatten().view(torch.uint8) for x in (lse, out)])
        parts = [each.to(out.device).split([lse.nbytes, out.nbytes]) for each in self._gather(packed)]
        outs = [part.view(out.dtype).view(out.shape) for _, part in parts]
        return outs, [part.view(lse.dtype).view(lse.shape) for part, _ in parts]

    def _gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        mine = mine.to(self._device)
        everyones = [torch.empty_like(mine) for _ in range(self.count)]
        try:
            dist.all_gather(everyones, mine, group=self._group)
        except RuntimeError as error:
            raise lf.DeviceError(f"a rank has died or stopped answering, and its pages with it: {error}") from error
        return everyones

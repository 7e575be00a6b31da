"""What travels between the ranks."""

import hashlib
import secrets
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

import longfold as lf
from longfold._turns import Turns

_T = TypeVar("_T")

_FAILED = -1
_SKETCHED_TENSORS, _PROJECTIONS = 3, 4
# Of a tensor's norm. Ranks on different hardware round differently, by a few percent in a deep bfloat16 model.
_TOLERANCE = 0.25


@dataclass(frozen=True)
class Proposal(Generic[_T]):
    """What one rank has worked out for a call, and what the others must share for it to stand."""

    result: _T
    facts: object  # They must be equal.
    tensors: tuple[torch.Tensor, ...] = ()  # They must be equal but for rounding.


class Ranks:
    def __init__(self, group: Any, gpu: torch.device | None) -> None:
        """`gpu` is that of the cache, if it has one."""
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("a sharded cache needs a process group; call torch.distributed.init_process_group() first")
        group = dist.group.WORLD if group is None else group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        if group not in _channels:
            _channels[group] = Turns(), _host_group(group)
        self.turns, host_group = _channels[group]
        self._group, self._device = host_group or group, torch.device("cpu")
        if dist.get_backend(group) == "nccl":
            self._device = gpu or torch.device("cuda", torch.cuda.current_device())

    def agree(self, propose: Callable[[], Proposal[_T]], complaint: str) -> tuple[_T, int]:
        """Every rank gets its own result and one random name for the call, or every rank raises.

        The message has a fixed size, since a collective whose sizes differ may end the process.
        """
        try:
            proposal = propose()
            facts = int.from_bytes(hashlib.sha256(repr(proposal.facts).encode()).digest()[:7], "little")
            mine = _message(facts, proposal.tensors)
        except Exception:
            self._gather(_message(_FAILED, ()))
            raise
        everyones = torch.stack(self._gather(mine)).cpu()
        all_facts, sketches = everyones[:, 0].tolist(), everyones[:, 2:].view(torch.float64)
        if _FAILED in all_facts:
            raise lf.DeviceError(f"the call failed on rank {all_facts.index(_FAILED)}, so no rank has made it")
        # All ranks compare the same numbers with rank 0's, so they come to the same verdict.
        sketches = sketches.unflatten(1, (_SKETCHED_TENSORS, -1))
        is_apart = ((sketches - sketches[0]).abs() > _TOLERANCE * sketches[0, :, :1]).flatten(1).any(dim=1).tolist()
        for rank in range(1, self.count):
            if all_facts[rank] != all_facts[0] or is_apart[rank]:
                raise ValueError(
                    f"rank {rank} {complaint} than rank 0: all must have the same model and options, "
                    "and give the same tokens in the same order; to sample, give them one seed"
                )
        return proposal.result, int(everyones[0, 1])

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


# For each process group: whose turn it is to send, and the group that sends in its place.
_channels: weakref.WeakKeyDictionary[Any, tuple[Turns, Any]] = weakref.WeakKeyDictionary()


def _host_group(group: Any) -> Any:
    """With no back end named, a GPU machine's group has only NCCL, which serves neither a CPU nor a shared GPU."""
    if dist.get_backend(group) == "nccl" or "cpu:" in dist.get_backend_config(group):
        return None
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo", use_local_synchronization=True)


def _message(facts: int, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """int64: the facts, a random name, and the bits of each tensor's sketch."""
    sketches = torch.zeros(_SKETCHED_TENSORS, 1 + _PROJECTIONS, dtype=torch.float64)
    if tensors:
        sketches[: len(tensors)] = torch.stack([_sketch(x) for x in tensors]).cpu()
    return torch.cat([torch.tensor([facts, secrets.randbits(63)]), sketches.flatten().view(torch.int64)])


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    """The norm, and sums with fixed random signs. Those of two tensors differ by about the norm of their difference."""
    x, generator = tensor.detach().flatten(1).float(), torch.Generator().manual_seed(0)
    by_token, by_channel = (
        (torch.randint(2, (size, _PROJECTIONS), generator=generator) * 2 - 1).to(x) for size in x.shape
    )
    return torch.cat([x.norm().view(1), (x @ by_channel * by_token).sum(dim=0)])

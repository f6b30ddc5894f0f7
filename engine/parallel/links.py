"""Sending a known pattern between ranks. Card-to-card copies can be corrupt, or hang, with no error from the driver."""

import threading
from collections.abc import Sequence

import torch
import torch.distributed as dist

from engine.errors import first_line
from engine.parallel.ranks import Ranks
from engine.parallel.share import Share

_VALUES = 1 << 18  # a megabyte from each rank, so that NCCL takes the paths that real tensors do
_SECONDS = 120
_REMEDY = (
    "Set NCCL_P2P_DISABLE=1, as launch/mixed.sh does, so that copies go through the host. "
    "To fix the link itself, turn off IOMMU and ACS in the BIOS, or reseat the cards and their risers."
)


def link_problem(ranks: Ranks, names: Sequence[str], pairs: Sequence[tuple[int, int]]) -> str | None:
    """Tries the collectives, and a direct exchange within each of `pairs`. Every rank returns the same verdict."""
    if ranks.size == 1:
        return None

    def rank(number: int) -> str:
        return f"rank {number} ({names[number]})"

    found: list[str] = []
    waiting_for = ["the others"]

    def exchange() -> None:
        if ranks.device.type == "cuda":
            torch.cuda.set_device(ranks.device)
        mine = _pattern(ranks, ranks.rank)
        try:
            gathered = Share(None, ranks.rank, ranks.size, split=True).whole(mine)
            received = list(enumerate(gathered.chunk(ranks.size)))
            for other in [a + b - ranks.rank for a, b in pairs if ranks.rank in (a, b)]:
                waiting_for[0] = rank(other)
                received.append((other, _swap(mine, other)))
            waiting_for[0], total = "the others", ranks.sum(mine.clone())
            for sender, values in received:
                if not torch.equal(values, _pattern(ranks, sender)):
                    found.append(f"What {rank(sender)} sends to {rank(ranks.rank)} arrives corrupted")
            for sender in range(ranks.size):
                total -= _pattern(ranks, sender)
            if total.any():
                found.append(f"A sum over all ranks is wrong on {rank(ranks.rank)}")
        except RuntimeError as error:
            found.append(f"The link of {rank(ranks.rank)} to {waiting_for[0]} failed: {first_line(error)}")

    ranks.wait()
    # On a dead link the call itself never returns.
    thread = threading.Thread(target=exchange, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    if thread.is_alive():
        found.append(f"For {_SECONDS} s, {rank(ranks.rank)} got no answer from {waiting_for[0]}")
    problems = [problem for each in ranks.gather(found[:1]) for problem in each]
    return f"{'. '.join(problems[:4])}. {_REMEDY}" if problems else None


def _pattern(ranks: Ranks, sender: int) -> torch.Tensor:
    """Never zero, different for each sender, and with every bit in use. Integers add up exactly in any order."""
    return (torch.arange(_VALUES, dtype=torch.int32, device=ranks.device) + sender * _VALUES + 1) * 0x21F0AAAD


def _swap(mine: torch.Tensor, other: int) -> torch.Tensor:
    theirs = torch.zeros_like(mine)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, mine, other), dist.P2POp(dist.irecv, theirs, other)]):
        work.wait()
    if theirs.is_cuda:
        torch.cuda.synchronize()
    return theirs

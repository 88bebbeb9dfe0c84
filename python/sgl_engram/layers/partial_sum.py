"""A sublayer's output before it is summed over experts and ranks, since the kernel that reads it may be able to."""

from typing import NamedTuple

from torch import Tensor

from sgl_engram.distributed.groups import LONE, Group
from sgl_kernel_ext.mailboxes import Mailboxes
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.moe import ExpertOutputs


class PartialSum(NamedTuple):
    part: Tensor | ExpertOutputs  # this rank's
    group: Group = LONE

    @property
    def mailboxes(self) -> Mailboxes | None:
        return self.group.mailboxes_for(self.part if isinstance(self.part, Tensor) else self.part.shared)

    def terms(self, ops: Ops, mailboxes: Mailboxes | None = None) -> Tensor | ExpertOutputs:
        """What a kernel is left to sum. It can sum over ranks only through `mailboxes`."""
        return self.part if mailboxes or self.group.size == 1 else self.total(ops)

    def total(self, ops: Ops) -> Tensor:
        return self.group.all_reduce(ops.summed(self.part))

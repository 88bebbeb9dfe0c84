"""Drafts that a test chooses, in an `InProcess`."""

from unittest import mock

from sgl_engram.models.deepseek.dspark import DSpark

BLOCK = 5
REAL_DRAFT = DSpark.__call__


def scripted(server, guess):
    """Replaces the drafts by `guess(request, anchor's position)`."""

    def draft(dspark, anchors, step, draw):
        _, confidence = REAL_DRAFT(dspark, anchors, step, draw)
        reqs = {run.allocation.slot: req for req, run in server.scheduler._batcher.running.items()}
        first = step.rows[:: dspark.rows]
        rows = [guess(reqs[slot], at) for slot, at in zip(first.slots.tolist(), first.positions.tolist(), strict=True)]
        return anchors.new_tensor([(row + [0] * BLOCK)[: confidence.shape[1]] for row in rows]), confidence

    return mock.patch.object(DSpark, "__call__", draft)


def right_for(golden, count=BLOCK):
    """Guesses of which the first `count` follow the golden's path."""

    def guess(req, position):
        ahead = golden.greedy_ids[position + 1 - req.prompt_len :]
        return [token + (index >= count) for index, token in enumerate(ahead)]

    return guess

"""What a rank does around a weight update."""

import math
import unittest
from types import SimpleNamespace
from unittest import mock

import torch

from sgl_engram.model_executor.image_encodings import ImageEncodings
from sgl_engram.model_loader.updates import UpdateBroken
from sgl_engram.protocol.messages import Heartbeat, Image, LoadWeights, ReceiveWeights
from sgl_engram.scheduler.maintenance import Maintenance
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

SPAN = SimpleNamespace(req=SimpleNamespace(images=[Image(0, 1, b"digest", 1, 1, b"rgb")]), start=0, end=1)


class TestUpkeep(unittest.TestCase):
    @mock.patch("sgl_engram.scheduler.maintenance.HEARTBEAT_SECONDS", math.inf)
    def test_an_update_shows_its_progress_and_outdates_image_encodings_even_if_it_fails(self):
        events, weight, embedded = [], torch.zeros(1, 1), torch.empty(1, 1)

        def update(*_):
            for grace in (5, 5, 60):  # the second comes too soon to be passed on
                runner.updater.on_progress(grace)
            weight.add_(1)
            raise UpdateBroken("Cut off.")

        images = ImageEncodings(lambda _: weight.clone(), torch.device("cpu"))
        runner = SimpleNamespace(images=images, updater=SimpleNamespace(from_disk=update, from_group=update))
        maintenance = Maintenance(runner, mock.Mock(), events.append)
        images.overlay(embedded, [SPAN])
        for updates, command in enumerate([LoadWeights("new"), ReceiveWeights("group", [], [], [])], 1):
            self.assertEqual(maintenance.do(command), "Cut off.")
            images.overlay(embedded, [SPAN])
            self.assertEqual(embedded.item(), updates)
        self.assertEqual(events, [Heartbeat(math.inf), Heartbeat(5), Heartbeat(60), Heartbeat()] * 2)

    @mock.patch("sgl_engram.scheduler.maintenance.time.monotonic", lambda: 0)
    def test_a_slow_step_is_announced_until_it_has_been_collected(self):
        events, profiler = [], mock.Mock(count_step=lambda: False)
        maintenance = Maintenance(mock.Mock(), profiler, events.append, copy_seconds=lambda rows: rows / 100)
        for rows, graces in [(1, [0]), (900, [90]), (500, [140, 50]), (1, [0]), (900, [90]), (0, [0])]:
            events.clear()
            if rows:
                maintenance.begin_step(rows)
            maintenance.end_round(stepped=bool(rows))
            self.assertEqual(events, [Heartbeat(grace) for grace in graces])


if __name__ == "__main__":
    unittest.main()

"""What a rank does around a weight update."""

import math
import unittest
from types import SimpleNamespace
from unittest import mock

import torch

from sgl_engram.managers.upkeep import Upkeep
from sgl_engram.model_executor.image_encodings import ImageEncodings
from sgl_engram.model_loader.updates import UpdateBroken
from sgl_engram.protocol.messages import Image, LoadWeights, Pulse, ReceiveWeights
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

SPAN = SimpleNamespace(req=SimpleNamespace(images=[Image(0, 1, b"digest", 1, 1, b"rgb")]), start=0, end=1)


class TestUpkeep(unittest.TestCase):
    @mock.patch("sgl_engram.managers.upkeep.PULSE_SECONDS", math.inf)
    def test_an_update_shows_its_progress_and_outdates_image_encodings_even_if_it_fails(self):
        events, weight, embedded = [], torch.zeros(1, 1), torch.empty(1, 1)

        def update(*_):
            for grace in (5, 5, 60):  # the second comes too soon to be passed on
                runner.updater.on_progress(grace)
            weight.add_(1)
            raise UpdateBroken("Cut off.")

        images = ImageEncodings(lambda _: weight.clone(), torch.device("cpu"))
        runner = SimpleNamespace(images=images, updater=SimpleNamespace(from_disk=update, from_group=update))
        upkeep = Upkeep(runner, mock.Mock(), events.append)
        images.overlay(embedded, [SPAN])
        for updates, chore in enumerate([LoadWeights("new"), ReceiveWeights("group", [], [], [])], 1):
            self.assertEqual(upkeep.do(chore), "Cut off.")
            images.overlay(embedded, [SPAN])
            self.assertEqual(embedded.item(), updates)
        self.assertEqual(events, [Pulse(math.inf), Pulse(5), Pulse(60), Pulse()] * 2)


if __name__ == "__main__":
    unittest.main()

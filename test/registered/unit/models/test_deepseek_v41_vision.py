"""Images in the model, against the goldens."""

import unittest
from unittest import mock

import torch
from msgspec.structs import replace

from sgl_engram.model_executor import image_encodings
from sgl_engram.models.deepseek_v41.vision import Vision, cut_patches
from sgl_engram.multimodal.canvas import prepare_image
from testkit.fixtures import TINY_GOLDEN, golden_json, golden_tensors
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close

register_cpu_ci(est_time=10, suite="base-a-test-cpu")
register_cuda_ci(est_time=20, stage="base-b", runner_config="1-gpu-small")

GOLDEN = golden_tensors()
IDS = GOLDEN["image2.input_ids"].tolist()


def load(server, file, start=0):
    return replace(prepare_image((TINY_GOLDEN / file).read_bytes(), server.config.vision), start=start)


def images(server):
    (prompt,) = (prompt for prompt in golden_json("manifest")["prompts"] if prompt["name"] == "image2")
    return [load(server, image["file"], image["start"]) for image in prompt["images"]]


class TestVision(unittest.TestCase):
    def test_patches_and_aligner_rows(self):
        server = InProcess(dtype="float32")
        vision = server.runner.model.vision
        for file in ("small.png", "medium.png", "large.png"):
            image = load(server, file)
            pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).view(image.height, image.width, 3)
            patches = cut_patches(pixels, 14)
            self.assertEqual(patches.flatten().tolist(), golden_tensors("inputs")[f"{file}.patches"].flatten().tolist())
            aligned = vision.align(vision.tower(patches.to(server.runner.pools.device)))
            assert_close(aligned.flatten(0, 1).cpu(), GOLDEN[f"{file}.aligner_out"])

    def test_chunks_split_images_that_are_encoded_once(self):
        server = InProcess(dtype="float32", chunked_prefill_size=7, enable_return_routed_experts=True)
        with mock.patch.object(Vision, "tower", autospec=True, side_effect=Vision.tower) as tower:
            reply = server.generate(IDS, 4, prompt_start=0, routing_start=0, images=images(server))
        self.assertEqual(tower.call_count, 2)
        assert_close(reply.prompt_logprobs, GOLDEN["image2.next_logprob"])
        assert_close(reply.logprobs, GOLDEN["image2.greedy_logprob"][:4])
        self.assertEqual(reply.routing_rows(12, 3).tolist(), GOLDEN["image2.routed_experts"][:83].tolist())

    def test_a_cone_runs_image_rows_again_after_their_encodings_are_gone(self):
        server = InProcess(dtype="float32", page_size=8, max_stored_windows=0)
        with mock.patch.object(image_encodings, "CACHED_IMAGE_ROWS", 1):
            for cached in (0, 72):
                reply = server.generate(IDS, 4, images=images(server))
                self.assertEqual(reply.cached_tokens, cached)
                assert_close(reply.logprobs, GOLDEN["image2.greedy_logprob"][:4])
        self.assertEqual(len(server.runner.images._cached), 1)

    def test_other_pixels_end_the_hit(self):
        server = InProcess(dtype="float32", page_size=8)
        first, second = images(server)
        other = replace(second, pixels=second.pixels[::-1], digest=second.digest[::-1])
        replies = [server.generate(IDS, 1, images=[first, image]) for image in (second, other)]
        self.assertEqual(replies[1].cached_tokens, 24)
        self.assertNotAlmostEqual(replies[0].logprobs[0], replies[1].logprobs[0], places=3)


if __name__ == "__main__":
    unittest.main()

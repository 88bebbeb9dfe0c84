"""What every prefill/decode layout must get right behind the real router."""

import importlib.util
import unittest
from concurrent.futures import ThreadPoolExecutor

from testkit.chat_goldens import chat_as_generate, chat_goldens
from testkit.drafts import DRAFT_FLAGS
from testkit.fixtures import text_goldens
from testkit.fleet import MODEL, Pair, half, launch_router, pd_workers, start_together, wait_until_idle
from testkit.replies import (
    PROMPT_LOGPROBS,
    ROUTING,
    assert_exact,
    check_alone,
    check_together,
    fresh_salt,
    request_for,
    shortened,
)

GOLDENS = {name: shortened(golden, 4) for name, golden in text_goldens().items()}


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"needs {package}")


@needs("smg")
class SplitCase(unittest.TestCase):
    BACKEND = "tcp"
    PREFILL = ("--tp-size", 2)
    DECODE = DRAFT_FLAGS
    ROUTER = ()
    HITS_ARE_CERTAIN = True

    @classmethod
    def setUpClass(cls):
        common = (
            "--disaggregation-transfer-backend",
            cls.BACKEND,
            "--disaggregation-secret",
            "sesame",
            "--enable-metrics",
        )
        prefill = half("prefill", "--page-size", 8, "--chunked-prefill-size", 301, *common, *cls.PREFILL)
        decode = half("decode", "--page-size", 32, *common, *cls.DECODE, tokens=2048)
        cls.prefill, cls.decode = start_together(cls.enterClassContext, prefill, decode)
        cls.pair = Pair(cls.prefill, cls.decode)
        groups = sum(server.get("/v1/loads")["dp_rank_count"] for server in (cls.prefill, cls.decode))
        cls.router = cls.enterClassContext(
            launch_router(*pd_workers([cls.prefill], [cls.decode]), *cls.ROUTER, groups=groups if cls.ROUTER else None)
        )
        cls.pool = cls.enterClassContext(ThreadPoolExecutor(4))

    def tearDown(self):
        wait_until_idle(self.prefill, self.decode)

    def assert_hit(self, info, tokens):
        if self.HITS_ARE_CERTAIN:
            self.assertEqual(info["cached_tokens"], tokens)

    def test_every_text_prompt_with_all_its_results_and_then_as_a_hit(self):
        salt = fresh_salt()
        replies = check_together(self.router, list(GOLDENS.values()), **PROMPT_LOGPROBS, **ROUTING, **salt)
        self.assertEqual(any("spec_verify_ct" in reply for reply in replies), "--speculative-algorithm" in self.DECODE)
        self.decode.post("/flush_cache")  # so that the cached pages have to travel
        for name, hit in (("len33", 32), ("len300", 296), ("len301", 296)):
            self.assert_hit(check_alone(self.router, GOLDENS[name], **ROUTING, **salt), hit)

    def test_every_chat_and_image_prompt_and_then_as_a_hit(self):
        for (golden, native, messages), hit in zip(chat_goldens("exact").values(), (32, 40, 72), strict=True):
            golden, salt = shortened(golden, 3), fresh_salt()
            request = request_for(golden, **PROMPT_LOGPROBS, **ROUTING, **salt) | native
            assert_exact(self.router.post("/generate", request), request, golden)
            request = request_for(golden, model=MODEL, **salt)
            assert_exact(reply := chat_as_generate(self.router, messages, request), request, golden)
            self.assert_hit(reply["meta_info"], hit)

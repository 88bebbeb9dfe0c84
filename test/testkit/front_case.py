"""A front process whose scheduler is the test."""

import asyncio
import unittest

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.messages import Ready
from testkit.fixtures import TINY_CHECKPOINT


class FrontCase(unittest.IsolatedAsyncioTestCase):
    """`sent` has what the latest request sent to the scheduler."""

    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)
        self.start()

    def start(self, **flags):
        self.sent = []
        self.args = ServerArgs(**{"model_path": str(TINY_CHECKPOINT)} | flags)
        config = ModelConfig.load(self.args)
        ready = Ready("cpu", 10**6, 8, {})
        self.manager = TokenizerManager(self.args, config, Tokenizer(config.tokenizer_file), ready, self.sent.append)

    async def submit(self, body, read=read_chat_completion):
        """The first message to the scheduler."""
        self.sent.clear()
        chat, self.request = read(body, self.args)
        self.generation = await self.manager.submit_chat(chat)
        return self.sent[0]

    async def assert_refused(self, body, cause, read=read_chat_completion):
        with self.subTest(cause=cause):
            with self.assertRaisesRegex(ValueError, cause) as raised:
                await self.submit(body, read)
            self.assertEqual((raised.exception.status, self.sent), (400, []))

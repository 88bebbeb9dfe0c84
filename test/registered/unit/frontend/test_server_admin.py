"""How weight updates take turns with requests. The test plays the scheduler."""

import asyncio
import unittest
from unittest import mock

import msgspec

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.admin import server_admin
from sgl_engram.frontend.errors import RequestError, ServerError
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol import messages as m
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

CONFIG = ModelConfig.load(ServerArgs(model_path=str(TINY_CHECKPOINT)))
LOAD = m.Load(0, 0, 0, 0, 0, paused=False)
DISK = {"model_path": "new", "weight_version": "2"}
TENSORS = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2]]}


class TestServerAdmin(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)
        self.start()

    def start(self, **flags):
        self.sent, self.chores, self.answering = [], asyncio.Queue(), True
        args = ServerArgs(model_path="old", weight_version="1", **flags)
        self.manager = TokenizerManager(args, CONFIG, None, m.Ready("cpu", 1000, 8, {}), self.hear)
        self.admin = self.manager.admin

    def hear(self, message):
        if not isinstance(message, m.Control):
            self.sent.append(message)
            return
        if not isinstance(message.command, m.Describe):
            self.sent.append(message.command)
        if isinstance(message.command, m.MaintenanceCommand):
            self.chores.put_nowait(message.id)
        elif self.answering:
            asyncio.get_running_loop().call_soon(self.manager.on_control_reply, m.ControlReply(message.id, LOAD))

    def kinds(self):
        return [type(message).__name__ for message in self.sent]

    async def answer_chore(self, **outcome):
        self.manager.on_control_reply(m.ControlReply(await asyncio.wait_for(self.chores.get(), 60), LOAD, **outcome))

    async def complete(self, call, **outcome):
        return (await asyncio.gather(call, self.answer_chore(**outcome)))[0]

    async def begin(self, call):
        """Lets `call` get as far as it can."""
        task = asyncio.create_task(call)
        await asyncio.sleep(0.12)
        return task

    async def submit(self, **fields):
        generation = await self.manager.submit(parse_generate({"input_ids": [5], **fields}).prompts)
        return self.manager.replies(generation, False)

    def finish_requests(self):
        ids = [message.id for message in self.sent if isinstance(message, m.Generate)]
        self.manager.on_outputs([m.Output(key, [7], finish=m.Finish("length")) for key in ids])

    async def meta_info(self, replies):
        return (await asyncio.wait_for(replies.whole(), 60))["meta_info"]

    async def test_an_update_waits_for_earlier_requests_and_holds_later_ones(self):
        earlier = await self.submit()
        update = await self.begin(self.admin.update_from_disk(DISK))
        later = await self.submit()
        self.assertEqual(self.kinds(), ["Generate"])
        self.finish_requests()
        await self.complete(update)
        self.assertEqual(self.sent[1:3], [m.LoadWeights("new"), m.SetWeightVersion("2", weight_epoch=1)])
        self.finish_requests()
        self.assertEqual([(await self.meta_info(each))["weight_version"] for each in (earlier, later)], ["1", "2"])
        for info in (self.manager.model_info(), await self.manager.server_info()):
            self.assertEqual((info["model_path"], info["weight_version"]), ("new", "2"))

    async def test_only_in_place_on_a_whole_server_keeps_what_other_weights_cached(self):
        for mode, pause, epoch in [
            ("null", None, 1),
            ("null", "retract", 1),
            ("null", "in_place", 0),
            ("prefill", "in_place", 1),
        ]:
            self.start(disaggregation_mode=mode)
            if pause:
                await self.admin.pause(pause)
            await self.complete(self.admin.update_from_disk(DISK | {"flush_cache": False}), weights_changed=True)
            self.assertIn(m.SetWeightVersion("2", epoch), self.sent)

    async def test_abort_all_requests_spares_those_that_come_later(self):
        earlier = await self.submit()
        update = await self.begin(self.admin.update_from_group(TENSORS | {"abort_all_requests": True}))
        await self.submit()
        await self.complete(update)
        self.assertEqual((await self.meta_info(earlier))["finish_reason"]["type"], "abort")
        self.assertEqual(self.kinds(), ["Generate", "Cancel", "ReceiveWeights", "SetWeightVersion", "Generate"])

    async def test_a_paused_server_updates_at_once_and_resumes_only_afterwards(self):
        for mode in ("retract", "in_place"):
            self.start()
            replies = await self.submit()
            update = await self.begin(self.admin.update_from_disk(DISK))
            await self.admin.pause(mode)  # it need not have come first
            resume = await self.begin(self.admin.resume())
            await self.complete(update)
            await resume
            self.assertEqual(self.kinds(), ["Generate", "Pause", "LoadWeights", "SetWeightVersion", "Continue"])
            self.finish_requests()
            self.assertEqual((await self.meta_info(replies))["weight_version"], "2")

    async def test_flush_cache_and_keep_pause_are_honoured(self):
        await self.complete(self.admin.update_from_disk({"model_path": "x", "flush_cache": False, "keep_pause": True}))
        self.assertEqual(self.sent[1:], [m.SetWeightVersion("1", weight_epoch=0), m.Pause("retract")])

    async def test_keep_pause_does_not_let_a_later_update_keep_old_prefixes(self):
        for pause in (None, "retract"):
            self.start()
            if pause:
                await self.admin.pause(pause)
            bucket = TENSORS | {"flush_cache": False, "keep_pause": True}
            await self.complete(self.admin.update_from_group(bucket))  # a frozen tensor
            await self.complete(self.admin.update_from_group(bucket), weights_changed=True)
            self.assertIn(m.SetWeightVersion("1", weight_epoch=1), self.sent)

    async def test_a_refusal_changes_nothing(self):
        with self.assertRaisesRegex(RequestError, "No such folder"), self.assertLogs(server_admin.logger, "ERROR"):
            await self.complete(self.admin.update_from_disk(DISK), error="No such folder.")
        await self.submit()
        self.assertEqual(self.kinds(), ["LoadWeights", "Generate"])
        self.assertEqual((self.manager.weight_version, self.admin.model_path), ("1", "old"))

    async def test_a_failure_that_changes_only_the_checksum_reaches_the_hand_offs_while_they_are_held(self):
        self.start(disaggregation_mode="decode")
        with self.assertRaisesRegex(RequestError, "Cut off"), self.assertLogs(server_admin.logger, "ERROR"):
            await self.complete(self.admin.update_from_group(TENSORS), error="Cut off.", weights_changed=True)
        self.assertEqual(self.kinds()[-2:], ["SetWeightVersion", "ReleaseHandoffs"])

    async def test_half_updated_weights_are_never_run(self):
        update = await self.begin(self.admin.update_from_disk(DISK))
        held = await self.submit()
        with self.assertRaisesRegex(RequestError, "Cut off"):
            await self.complete(update, error="Cut off.", unfit="Half done.")
        for call, error in (
            (held.whole(), ServerError),
            (self.submit(), ServerError),
            (self.admin.resume(), RequestError),
        ):
            with self.assertRaisesRegex(error, "Half done"):
                await call
        self.assertEqual(self.sent, [m.LoadWeights("new"), m.SetWeightVersion("1", weight_epoch=1)])
        await self.complete(self.admin.update_from_disk(DISK))
        await self.submit()
        self.assertEqual(self.kinds()[-1], "Generate")

    async def test_brackets_hold_requests_across_several_updates(self):
        await self.admin.begin_update({})
        await self.admin.begin_update({})
        aborted, _ = await self.submit(rid="job"), await self.submit()
        await self.complete(self.admin.update_from_group(TENSORS), unfit="Scales are missing.")
        await self.submit()
        await self.complete(self.admin.update_from_group(TENSORS))
        await self.admin.abort("job")
        await self.manager.prove_generation()
        self.assertEqual((await self.meta_info(aborted))["finish_reason"]["type"], "abort")
        with self.assertRaisesRegex(RequestError, "end_weight_update"):
            await self.admin.resume()
        self.assertEqual(self.kinds(), ["ReceiveWeights", "SetWeightVersion"] * 2)
        await self.admin.end_update({})
        self.assertEqual(self.kinds()[4:], ["Generate"] * 2)
        with self.assertRaisesRegex(RequestError, "begin_weight_update"):
            await self.admin.end_update({})

    async def test_an_update_outlasts_its_caller_and_health_is_answered_meanwhile(self):
        update = await self.begin(self.admin.update_from_disk(DISK))
        update.cancel()
        self.answering = False
        self.manager.on_heartbeat(m.Heartbeat(grace=60))
        await asyncio.wait_for(self.manager.prove_generation(), 60)
        self.answering = True
        await self.answer_chore()
        await self.admin.resume()
        self.assertEqual(self.manager.weight_version, "2")

    async def test_health_is_answered_while_a_profile_that_has_its_steps_is_written(self):
        await self.complete(self.admin.start_profile({"num_steps": 1}))
        self.answering = False
        asked_before = await self.begin(self.manager.load())
        self.manager.on_heartbeat(m.Heartbeat(grace=60))
        await asyncio.wait_for(asyncio.gather(asked_before, self.manager.prove_generation()), 60)
        self.manager.on_heartbeat(m.Heartbeat())
        asked_after = await self.begin(self.manager.load())
        self.assertEqual((self.kinds(), asked_after.done()), (["StartProfile"], False))

    async def test_the_load_is_kept_fresh_through_slow_steps(self):
        await self.manager.load()
        self.manager.on_heartbeat(m.Heartbeat(grace=60))
        with mock.patch(f"{__name__}.LOAD", msgspec.structs.replace(LOAD, num_running_reqs=77)):
            stale = await (await self.begin(self.manager.load()))
        self.assertEqual((stale, (await self.manager.load()).num_running_reqs), (LOAD, 77))

    async def test_held_requests_count_as_waiting(self):
        await self.admin.begin_update({})
        await self.submit(sampling_params={"n": 3})
        loads = [await self.manager.load(), *await self.manager.group_loads()]
        self.assertEqual([load.num_waiting_reqs for load in loads], [3, 3])

    async def test_a_new_label_keeps_the_cache(self):
        replies = await self.submit()
        await self.admin.change_version({"new_version": "b", "abort_all_requests": False})
        await self.admin.change_version({"new_version": ""})
        self.assertEqual(
            self.sent[1:], [m.SetWeightVersion("b", 0), m.Cancel([self.sent[0].id]), m.SetWeightVersion("", 0)]
        )
        self.assertEqual((await self.meta_info(replies))["finish_reason"]["type"], "abort")

    async def test_a_trainers_bad_fields_close_the_groups(self):
        for fields, cause in [({"load_format": "flattened_bucket"}, "flattened"), ({"shapes": [[2**64]]}, "shapes")]:
            with self.assertRaisesRegex(RequestError, cause):
                await self.complete(self.admin.update_from_group(TENSORS | fields))
        self.assertEqual(self.sent, [m.CloseGroups()] * 2)

    async def test_bad_fields_are_refused_before_anything_is_held(self):
        for method, fields, cause in (
            (self.admin.update_from_disk, {}, "model_path"),
            (self.admin.update_from_disk, {"model_path": "a\0b"}, "model_path"),
            (self.admin.update_from_disk, DISK | {"is_async": True}, "is_async"),
            (self.admin.begin_update, {"selector": "draft"}, "selector"),
            (self.admin.start_profile, {"output_dir": "a\nforged log line"}, "output_dir"),
            (self.admin.start_profile, {"activities": ["MEM"]}, "MEM"),
            (self.admin.start_profile, {"profile_prefix": "../x"}, "profile_prefix"),
            (self.admin.start_profile, {"profile_by_stage": True}, "profile_by_stage"),
        ):
            with self.subTest(cause), self.assertRaisesRegex(RequestError, cause):
                await method(fields)
        await self.submit()
        self.assertEqual(self.kinds(), ["Generate"])

    async def test_the_queue_limit_counts_requests_that_are_being_tokenized(self):
        self.start(max_queued_requests=2)
        accepted = [asyncio.create_task(self.submit()) for _ in range(2)]
        await asyncio.sleep(0)
        self.manager.inputs = None  # a refusal must not wait for any such work
        with self.assertRaisesRegex(ServerError, "queue is full"):
            await self.submit()
        await asyncio.wait(accepted)


if __name__ == "__main__":
    unittest.main()

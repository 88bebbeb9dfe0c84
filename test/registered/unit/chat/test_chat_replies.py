"""Scripted replies, cut into outputs at random, through the parser and each protocol's writer."""

import json
import random
import unittest

import deepseek_recipe as recipe
import orjson

from sgl_engram.entrypoints.dialects.anthropic_reply import MessagesWriter
from sgl_engram.entrypoints.dialects.chat_completions_reply import ChatCompletionWriter
from sgl_engram.entrypoints.dialects.responses_reply import ResponsesWriter
from sgl_engram.entrypoints.dialects.responses_request import ResponsesOptions
from sgl_engram.frontend.chat_stream import ChatStream
from sgl_engram.protocol.messages import Finish, Output
from testkit.chat import EOS, D, calls, ids, invoke, parameter, plain_ids, tool, user
from testkit.front_case import FrontCase
from testkit.parrot_scheduler import scores
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

THINKING = {"reasoning_effort": "low"}
WORDS = ["the", " gate", "é", "你好", "🦜", "\n", "\n\n", "<", "</", " a < b", '"', "\\", "{", "\r\n", "invoke>", " "]
GOOD, GOOD_CALL = invoke("camera", gate="north"), ("camera", {"gate": "north"})


def script(rng):
    """A well-formed reply, whether it thinks, and its reasoning, text and calls."""

    def prose():
        return "".join(["x", *rng.choices(WORDS, k=rng.randrange(8)), "y"]) if rng.random() < 0.8 else ""

    def value():
        return rng.choice([prose(), "".join(rng.choices(WORDS, k=3)), 1.5, None, [prose(), True], {"k": prose()}])

    thinks, text = rng.random() < 0.6, prose()
    reasoning = prose() if thinks else ""
    made = [(f"tool{k}", {f"p{j}": value() for j in range(rng.randrange(4))}) for k in range(rng.randrange(4))]
    markup = calls(*(invoke(name, **arguments) for name, arguments in made)) if made else ""
    return (f"\n{reasoning}\n</think>\n\n" if thinks else "") + text + markup, thinks, (reasoning, text, made)


def from_chat(*messages):
    made = [call["function"] for message in messages for call in message.get("tool_calls") or []]
    return (
        "".join(message.get("reasoning_content") or "" for message in messages),
        "".join(message.get("content") or "" for message in messages),
        [(call["name"], json.loads(call["arguments"])) for call in made],
    )


def from_blocks(blocks):
    return (
        "".join(block.get("thinking", "") for block in blocks),
        "".join(block.get("text", "") for block in blocks),
        [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
    )


def blocks_of(events):
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(dict(event["content_block"]))
        elif event["type"] == "content_block_delta":
            assert event["index"] == len(blocks) - 1
            for name in event["delta"].keys() & {"text", "thinking"}:
                blocks[-1][name] += event["delta"][name]
            if "partial_json" in event["delta"]:
                blocks[-1]["input"] = json.loads(event["delta"]["partial_json"])
    return blocks


def without_ids(response):
    return [{key: value for key, value in item.items() if "id" not in key} for item in response["output"]]


class RepliesTest(FrontCase):
    async def run_script(self, tokens, rng=None, **fields):
        """Each protocol's whole reply or, with `rng`, its events."""
        body = {"messages": [user("Go")], "tools": [tool()], "logprobs": True} | fields
        message = await self.submit(body)
        manager, generation = self.manager, self.generation
        writers = [
            ChatCompletionWriter(manager, self.request, generation),
            MessagesWriter(manager, generation.samples[0]),
            ResponsesWriter(manager, ResponsesOptions(True, False, {}), {}, {"id": "r"}, generation.samples[0], list),
        ]
        stream, events, done = ChatStream(generation), [writer.opening() for writer in writers], 0
        updates = stream.updates()
        while done < len(tokens) and not generation.samples[0].ending:
            burst = tokens[done : done + rng.choice([1, 1, 2, 5, 20])] if rng else tokens
            logprobs = [scores(done + offset, message.logprobs) for offset in range(len(burst))]
            done += len(burst)
            finish = Finish("stop" if tokens[-1] == EOS else "length") if done == len(tokens) else None
            manager.on_outputs([Output(message.id, burst, logprobs, finish=finish)])
            for update in await anext(updates) if rng else []:
                for written, writer in zip(events, writers):
                    written += writer.events(update)
        if not rng:
            whole = await stream.whole()
            events = [writer.whole(whole) for writer in writers]
        return json.loads(orjson.dumps(events))

    async def reply(self, tokens, **fields):
        """The unstreamed choice, once three random streams of each protocol have been held against it."""
        chat, anthropic, response = await self.run_script(tokens, **fields)
        (choice,) = chat["choices"]
        said = from_chat(choice["message"])
        self.assertEqual(from_blocks(anthropic["content"]), said)
        for seed in range(3):
            chunks, message_events, response_events = await self.run_script(tokens, random.Random(seed), **fields)
            parts = [chunk["choices"][0] for chunk in chunks]
            self.assertEqual(from_chat(*(part["delta"] for part in parts)), said)
            indices = [call["index"] for part in parts for call in part["delta"].get("tool_calls", [])]
            self.assertEqual(indices, list(range(len(said[2]))))
            self.assertEqual([e for part in parts for e in part["logprobs"]["content"]], choice["logprobs"]["content"])
            for name in ("finish_reason", "matched_stop", "dropped_tool_calls"):
                self.assertEqual([part.get(name) for part in parts], [None] * (len(parts) - 1) + [choice.get(name)])

            self.assertEqual(from_blocks(blocks_of(message_events)), said)
            self.assertEqual(message_events[-2]["delta"]["stop_reason"], anthropic["stop_reason"])

            self.assertEqual(without_ids(response_events[-1]["response"]), without_ids(response))
            self.assertEqual([event["sequence_number"] for event in response_events], [*range(len(response_events))])
            deltas = [
                [event["delta"] for event in response_events if event["type"] == f"response.{kind}.delta"]
                for kind in ("reasoning_text", "output_text", "function_call_arguments")
            ]
            self.assertEqual(("".join(deltas[0]), "".join(deltas[1])), said[:2])
            self.assertEqual(list(map(json.loads, deltas[2])), [arguments for _, arguments in said[2]])
        return choice | {"said": said, "usage": chat["usage"]}

    async def test_any_cut_gives_the_scripted_reply(self):
        rng = random.Random(0)
        for _ in range(60):
            text, thinks, expected = script(rng)
            with self.subTest(text):
                choice = await self.reply([*ids(text), EOS], **THINKING if thinks else {})
                self.assertEqual(choice["said"], expected)
                self.assertEqual(choice["finish_reason"], "tool_calls" if expected[2] else "stop")
                self.assertNotIn("dropped_tool_calls", choice)
                thought = len(ids(text[: text.index("</think>")])) + 1 if thinks else 0
                self.assertEqual(choice["usage"]["reasoning_tokens"], thought)

    async def test_deepseeks_parser_reads_whole_replies_alike(self):
        rng = random.Random(1)
        for _ in range(60):
            text, thinks, _ = script(rng)
            request = recipe.ConversationRequest(recipe.Conversation(), recipe.ModelVersion.DeepseekV41Flash)
            stage = recipe.ThinkingInitialStage.ReasoningStart if thinks else None
            generator = recipe.ChatCompletionRequest.chunk_generator(request, "", "")
            theirs = recipe.StreamProcessor(generator, recipe.ParsingOptions(thinking_initial_stage=stage))
            response = recipe.ChatCompletionResponse("", "", 0, 0, 0)
            chunk, stop = recipe.InferenceChunk, recipe.InferenceFinishReason.Stop
            for piece in (chunk.ready(), chunk.text(text), chunk.finish(stop)):
                for delta in theirs.push(piece):
                    response.accumulate(delta)
            ours, *_ = await self.run_script([*ids(text), EOS], **THINKING if thinks else {})
            expected = json.loads(response.to_json())["choices"][0]["message"]
            self.assertEqual(from_chat(ours["choices"][0]["message"]), from_chat(expected), text)

    async def test_a_damaged_call_is_dropped_and_counted(self):
        start, end = f'<{D} invoke name="camera">\n', f"</{D} invoke>\n"
        for damaged in [
            start + parameter("gate", "x" + parameter("zoom", 2)) + end,
            start + parameter("gate", f"a {D} b") + end,
            start + parameter("gate", "{oops").replace("true", "false") + end,
            start + parameter("gate", float("nan")) + end,
            start + "words" + end,
            invoke("").replace("\n", "", 1),
            parameter("gate", "x") + end,
        ]:
            for markup in (calls(damaged, GOOD), calls(GOOD, damaged)):
                with self.subTest(markup):
                    choice = await self.reply([*ids("Hi" + markup), EOS])
                    self.assertEqual((choice["said"], choice["dropped_tool_calls"]), (("", "Hi", [GOOD_CALL]), 1))

    async def test_no_length_limit_leaks_markup_or_half_a_call(self):
        tokens = ids("Hi" + calls(GOOD, GOOD))
        for length in range(len(ids("Hi")), len(tokens) + 1):
            chat, *_ = await self.run_script(tokens[:length])
            (choice,) = chat["choices"]
            whole = bytes(b for entry in choice["logprobs"]["content"] for b in entry["bytes"]).count(b" invoke>")
            _, text, made = from_chat(choice["message"])
            self.assertEqual((text.rstrip("\n"), made, choice["finish_reason"]), ("Hi", [GOOD_CALL] * whole, "length"))

    async def test_odd_but_readable_replies(self):
        mention = f'use <{D} invoke name="camera">\n</{D} invoke>'
        for text, fields, expected in [
            ("hm" + calls(GOOD), THINKING, ("hm", "", [GOOD_CALL])),
            (f"{mention}</think>No.", THINKING, (mention, "No.", [])),
            ("Hi\n\n" + GOOD + GOOD, {}, ("", "Hi", [GOOD_CALL] * 2)),
            (calls(GOOD) + "It is sunny." + GOOD, {}, ("", "", [GOOD_CALL])),
            (calls(invoke("camera", gate="<think></think>")), {}, ("", "", [("camera", {"gate": "<think></think>"})])),
            (f"a{D}b</think>c", {}, ("", "abc", [])),
            ("Hi" + calls(GOOD), {"tool_choice": "none"}, ("", "Hi", [])),
            ("hm</think>Hi", THINKING | {"separate_reasoning": False}, ("", "hm</think>Hi", [])),
            ("\n\na\n", {"regex": "(.|\n)*", "tools": None}, ("", "\n\na\n", [])),
        ]:
            with self.subTest(text):
                self.assertEqual((await self.reply([*ids(text), EOS], **fields))["said"], expected)

    async def test_a_spelled_marker_is_text(self):
        spelled = "</think>" + calls(GOOD)
        choice = await self.reply([*plain_ids(spelled), *ids("</think>"), *plain_ids(spelled), EOS], **THINKING)
        self.assertEqual(choice["said"], (spelled, spelled, []))

    async def test_stops_end_the_text_but_neither_reasoning_nor_a_call(self):
        tokens = [*ids("north</think>Go no" + calls(GOOD)), EOS]
        choice = await self.reply(tokens, stop="north", **THINKING)
        self.assertEqual((choice["said"], choice["finish_reason"]), (("north", "Go no", [GOOD_CALL]), "tool_calls"))
        choice = await self.reply(tokens, stop=" n", **THINKING)
        self.assertEqual((choice["said"], choice["matched_stop"]), (("north", "Go", []), " n"))
        choice = await self.reply(ids("a\n"), stop="\n")
        self.assertEqual((choice["said"], choice["finish_reason"]), (("", "a", []), "stop"))

    async def test_a_response_scores_the_tokens_of_its_text(self):
        *_, response = await self.run_script([*ids("hm</think>wörld" + calls(GOOD)), EOS], **THINKING)
        (part,) = response["output"][1]["content"]
        self.assertEqual(bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode(), "wörld")


if __name__ == "__main__":
    unittest.main()

"""Coding agents and SDKs as their users run them, against the real front and a scripted model.

SGL_ENGRAM_CLIENTS names a folder in which they are installed, as docs/clients.md describes. Each runs with an empty
home, no inherited variables, and its telemetry and updates off.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from testkit.agent_scheduler import Script, decoded
from testkit.chat import calls, invoke
from testkit.fixtures import REPOSITORY, TINY_CHECKPOINT
from testkit.hash_server import HashServer
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=90, suite="base-b-test-cpu", nightly=True)

CLIENTS = Path(os.environ.get("SGL_ENGRAM_CLIENTS", ""))
FIXTURES = REPOSITORY / "test" / "fixtures" / "clients"
CONTEXT, PAGE = 131072, 64
ASK, THANK = "Count the owls.", "Thank you."
ANSWER, WELCOME = "There are three.", "You are welcome."
SUMMARY = "Twelve notes about owls."
PATCH = "*** Begin Patch\n*** Add File: owls.txt\n+three\n*** End Patch\n"
MCP_SERVER = f'mcp_servers.barn = {{ command = "{sys.executable}", args = ["{FIXTURES}/mcp_server.py"] }}'
COMMAND = "echo owls-$((1 + 2))"


@unittest.skipUnless(CLIENTS.name, "needs SGL_ENGRAM_CLIENTS")
class ClientCase(unittest.TestCase):
    flags = ()

    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        model = shutil.copytree(TINY_CHECKPOINT, cls.folder / "model")
        config = (model / "config.json").read_text()
        (model / "config.json").write_text(config.replace('embeddings": 16384', f'embeddings": {CONTEXT}'))
        cls.script = Script(cls.folder)
        flags = ("--served-model-name", "v41", "--enable-cache-report", *cls.flags)
        cls.server = cls.enterClassContext(launch_server(*flags, model=model, env=cls.script.environment))

    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.home / "barn").mkdir()

    def script_round_trip(self, *made):
        self.script.begin([THANK, WELCOME], ["owls-3", ANSWER], [ASK, "Looking." + calls(*made)])

    def run_client(self, *command, may_fail=False, **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "DO_NOT_TRACK": "1"} | variables
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run(list(map(str, command)), cwd=self.home / "barn", env=env, check=False, **options)
        self.assertTrue(done.returncode == 0 or may_fail, f"{done.stdout}\n{done.stderr}\n{self.server.log()[-2000:]}")
        return done.stdout + done.stderr * may_fail

    def assert_compacts(self, say):
        """`say(text, is_first)` takes a turn. The server's context is far smaller than the client believes."""
        self.script.begin()
        say("First note.", True)
        self.script.begin(["(?i)summar", f"<summary>{SUMMARY}</summary>"])
        for turn in range(8):
            overflows = self.server.log().count(": 400 after")
            say(f"Note {turn}: " + "q z " * 6000, False)
            if self.server.log().count(": 400 after") > overflows:
                break
        else:
            self.fail("The context never overflowed.")
        self.assertIn(SUMMARY, self.script.latest_prompt())
        self.assertNotIn("First note.", self.script.latest_prompt())

    def assert_cached_conversation(self, turns=3):
        """Each prompt continues the one before and its reply, and the real scheduler finds it in its radix cache."""
        requests = [request for request in self.script.requests() if "## Tools" in decoded(request["prompt"])]
        self.assertEqual(len(requests), turns)  # those without tools ask for a title
        server = HashServer(page_size=PAGE, pages=4096, chunk=8192, context=CONTEXT)
        server.runner.skip_model()
        for before, request in zip([None, *requests], requests):
            reply = server.submit(request["prompt"], 1)
            server.drain()
            if before:
                known = before["prompt"] + before["reply"]
                self.assertEqual(decoded(request["prompt"][: len(known)]), decoded(known))
                self.assertEqual(request["prompt"][: len(known)], known)
                self.assertGreater(reply.cached_tokens, len(before["prompt"]) - 2 * PAGE)


class CodexTest(ClientCase):
    def codex(self, *arguments, model="v41", more="", **expectation):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(
            f"""{f'model = "{model}"' if model else ""}
            model_provider = "local"
            model_context_window = 1000000
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features.plugins = false
            model_providers.local = {{ name = "local", base_url = "{self.server.url}/v1" }}
            {more}"""
        )
        return self.run_client(
            CLIENTS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", *arguments, **expectation
        )

    def converse(self, **settings):
        self.assertIn(ANSWER, self.codex(ASK, **settings))
        self.assertIn(WELCOME, self.codex("resume", "--last", THANK, **settings))

    def test_the_served_model_with_parallel_calls(self):
        self.script_round_trip(invoke("exec_command", cmd=COMMAND), invoke("exec_command", cmd="true"))
        self.converse()
        self.assert_cached_conversation()

    def test_it_recognises_an_overflow(self):
        self.assertIn("ran out of room", self.codex("\x7f" * (CONTEXT - 1000), may_fail=True))

    def test_its_default_model_which_calls_tools_from_code(self):
        self.script_round_trip(invoke("functions::exec", input=f"text(await tools.exec_command({{cmd: '{COMMAND}'}}))"))
        self.converse(model=None)
        self.assert_cached_conversation()

    def test_an_mcp_server_found_by_tool_search(self):
        self.script.begin(
            [THANK, WELCOME],
            ["owls-3", ANSWER],
            ['Updated Tool Schemas.*"mcp__barn::count"', calls(invoke("mcp__barn::count", place="barn"))],
            [ASK, calls(invoke("tool_search", query="count owls"))],
        )
        self.converse(model="gpt-5.5", more=MCP_SERVER)
        self.assert_cached_conversation(turns=4)

    def test_a_sub_agent_gets_its_task_and_reports_back(self):
        self.script.begin(
            ["owls-3", ANSWER],
            ["Visit the barn", "owls-3"],
            ["tool_result", calls(invoke("collaboration::wait_agent", timeout_ms=10000))],
            [ASK, calls(invoke("collaboration::spawn_agent", task_name="scout", message="Visit the barn."))],
        )
        self.assertIn(ANSWER, self.codex(ASK, model=None))

    def test_apply_patch(self):
        self.script.begin(["Success", ANSWER], [ASK, calls(invoke("apply_patch", input=PATCH))])
        self.assertIn(ANSWER, self.codex(ASK, model="gpt-5.5", more='sandbox_mode = "workspace-write"'))
        self.assertEqual((self.home / "barn" / "owls.txt").read_text(), "three\n")

    def test_an_mcp_server(self):
        self.script_round_trip(invoke("mcp__barn::count", place="barn"))
        self.converse(more=MCP_SERVER)
        self.assert_cached_conversation()


class ClaudeCodeTest(ClientCase):
    def claude(self, *arguments, **variables):
        return self.run_client(
            *(CLIENTS / "node_modules/.bin/claude", "--allowedTools", "Bash", "-p", *arguments),
            ANTHROPIC_BASE_URL=self.server.url,
            ANTHROPIC_AUTH_TOKEN="none",
            ANTHROPIC_MODEL="v41",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_TELEMETRY="1",
            DISABLE_AUTOUPDATER="1",
            **variables,
        )

    def test_two_turns(self):
        self.script_round_trip(invoke("Bash", command="echo owls-3"))
        self.assertIn(ANSWER, self.claude(ASK))
        self.assertIn(WELCOME, self.claude("--continue", THANK))
        self.assert_cached_conversation()

    def test_it_compacts_on_overflow(self):
        self.assert_compacts(lambda text, is_first: self.claude(*["--continue"] * (not is_first), text))


class OpencodeTest(ClientCase):
    flags = ("--context-length", 65536, "--default-thinking")

    def opencode(self, *arguments, may_fail=False):
        model = {"limit": {"context": 10**6, "output": 8192}, "interleaved": {"field": "reasoning_content"}}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.server.url}/v1"},
            "models": {"v41": model},
        }
        config = {
            "provider": {"local": provider},
            "enabled_providers": ["local"],
            "model": "local/v41",
            "share": "disabled",
        }
        switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        return self.run_client(
            *(CLIENTS / "node_modules/.bin/opencode", "run", "--pure", *arguments),
            OPENCODE_CONFIG_CONTENT=json.dumps(config),
            npm_config_offline="true",
            may_fail=may_fail,
            **{f"OPENCODE_DISABLE_{name}": "1" for name in switches},
        )

    def test_two_turns(self):
        self.script_round_trip(invoke("bash", command=COMMAND, description="Count"))
        self.assertIn(ANSWER, self.opencode(ASK))
        self.assertIn(WELCOME, self.opencode("--continue", THANK))
        self.assert_cached_conversation()

    def test_it_compacts_on_overflow(self):
        # It compacts and answers, but its exit status still reports the overflow.
        self.assert_compacts(lambda text, first: self.opencode(*["--continue"] * (not first), text, may_fail=True))


class LibrariesTest(ClientCase):
    flags = ("--default-thinking",)

    def test_the_vercel_ai_sdk(self):
        (self.home / "node_modules").symlink_to(CLIENTS / "node_modules")
        program = shutil.copy(FIXTURES / "ai_sdk.mjs", self.home)
        for store in ("true", "false"):
            with self.subTest(store=store):
                self.script_round_trip(invoke("count", place="barn"))
                output = self.run_client("node", program, f"{self.server.url}/v1", store)
                self.assertEqual(output.splitlines(), [ANSWER, WELCOME])
                self.assert_cached_conversation()

    def test_litellm_raises_its_context_error(self):
        program = f"""if True:
            import litellm
            for model, path in (("openai/v41", "/v1"), ("hosted_vllm/v41", "/v1"), ("anthropic/v41", "")):
                for stream in (False, True):
                    try:
                        messages = [{{"role": "user", "content": "Hi"}}]
                        options = {{"api_base": "{self.server.url}" + path, "api_key": "none", "stream": stream}}
                        litellm.completion(model, messages, max_tokens={CONTEXT}, **options)
                    except litellm.ContextWindowExceededError:
                        print("overflow")
            """
        offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
        output = self.run_client(CLIENTS / "venv/bin/python", "-c", program, **offline)
        self.assertEqual(output.splitlines().count("overflow"), 6)


if __name__ == "__main__":
    unittest.main()

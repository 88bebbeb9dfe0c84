"""Who may call what, over the routes that the server really has."""

import re
import unittest
from pathlib import Path

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.http import admin
from sgl_engram.entrypoints.http.app import build_app
from testkit.fixtures import REPOSITORY
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

OPEN = {"/health", "/health_generate", "/ready", "/metrics"}
# Any other route is expected to need the admin key. List one here only if it changes nothing for other users.
HARMLESS = re.compile(
    r"/generate|/openapi.json|(/v1)?/(de)?tokenize|/(get_)?(model_info|server_info|weight_version)|/get_load"
    r"|/v1/(completions|chat/completions|responses|messages|messages/count_tokens|models|loads)"
    r"|/tokenizer_info|/v1/models/{id:path}|/v1/responses/(input_tokens|{id})"  # only its owner knows a response's id
)
STRANGERS = {}, {"Authorization": "Bearer é"}, {"Authorization": "Basic us3r"}, {"x-api-key": ""}
USER, ADMIN = {"Authorization": "bearer us3r"}, {"X-Api-Key": "adm1n"}
CALLS = [(method, route.path) for route in build_app(ServerArgs(), None).routes for method in sorted(route.methods)]


class TestAccess(unittest.TestCase):
    def check(self, flags, expect):
        """`expect` gives the refusals of a stranger, a user and an admin on a harmless route, then on another."""
        with launch_server(*flags, "--enable-metrics", env=ENVIRONMENT) as server:
            for method, path in CALLS:
                stranger, *known = (None,) * 3 if path in OPEN else expect[not HARMLESS.fullmatch(path)]
                # Whoever gets past the guard is then refused for this body, so that no call has an effect.
                statuses = [server.request(method, path, b"[]", each).status for each in (*STRANGERS, USER, ADMIN)]
                expected = [refusal or 400 for refusal in (*[stranger] * len(STRANGERS), *known)]
                self.assertEqual(statuses, expected, (method, path))
            shown = server.request("GET", "/server_info", None, USER).body.decode() + server.log()
        self.assertNotRegex(shown, "us3r|adm1n")

    def test_both_keys(self):
        self.check(["--api-key", "us3r", "--admin-api-key", "adm1n"], [(401, None, None), (401, 403, None)])

    def test_one_key_guards_the_admin_routes_too(self):
        self.check(["--api-key", "us3r"], [(401, None, 401), (401, None, 401)])

    def test_the_admin_key_alone_leaves_generation_open(self):
        self.check(["--admin-api-key", "adm1n"], [(None, None, None), (401, 401, None)])

    def test_no_other_route_can_reach_what_changes_the_server(self):
        sources = (REPOSITORY / "python" / "sgl_engram" / "entrypoints").glob("*/*.py")
        users = [
            path.name for path in sources if re.search(r"(?<!http)\.admin\b(?! import requests)", path.read_text())
        ]
        self.assertEqual(users, [Path(admin.__file__).name])


if __name__ == "__main__":
    unittest.main()

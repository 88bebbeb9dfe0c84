"""What a web page can make a browser send."""

import unittest

import httpx2

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.http.app import build_app
from sgl_engram.frontend.errors import ServerError
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")

PASSED, REFUSED = 503, 403  # whatever passes the guards finds that there is no model
PAGE = "https://page.example"
KEY = {"x-api-key": "k"}
BROWSER = {"user-agent": "Mozilla/5.0"}


def no_model():
    raise ServerError("There is no model.")


class CrossSiteTest(unittest.IsolatedAsyncioTestCase):
    async def call(self, headers, method="POST", path="/flush_cache", address="127.0.0.1", **flags):
        transport = httpx2.ASGITransport(build_app(ServerArgs(**flags), no_model))
        async with httpx2.AsyncClient(transport=transport, base_url=f"http://{address}:30000") as client:
            return await client.request(method, path, headers=headers)

    async def expect(self, status, cases, **flags):
        for headers in cases:
            with self.subTest(headers=headers, **flags):
                self.assertEqual((await self.call(headers, **flags)).status_code, status)

    async def test_every_route_refuses_a_foreign_page_or_host(self):
        for route in build_app(ServerArgs(), None).routes:
            for method in route.methods:
                foreign = {"origin": PAGE}, {"host": "page.example:30000"}, {"sec-fetch-site": "cross-site"}
                await self.expect(REFUSED, foreign, method=method, path=route.path)

    async def test_the_refusal_names_the_flag(self):
        self.assertIn("page.example is not in --allowed-origins", (await self.call({"origin": PAGE})).text)
        self.assertIn("--allowed-hosts", (await self.call({"host": "page.example"})).text)

    async def test_other_pages_on_this_machine_are_foreign_too(self):
        origins = "null", "", "http://127.0.0.1:3000", "http://127.0.0.1:30000.page.example"
        await self.expect(REFUSED, [*({"origin": origin} for origin in origins), {"sec-fetch-site": "same-site"}])

    async def test_programs_and_the_address_bar_pass(self):
        hosts = "localhost", "LOCALHOST.:1", "[::1]:30000", "127.0.0.2", "model.localhost", ""
        others = {"origin": "http://127.0.0.1:30000"}, {"sec-fetch-site": "none"}, {"sec-fetch-mode": "cors"}
        await self.expect(PASSED, [*({"host": host} for host in hosts), *others, {"referer": PAGE}])

    async def test_names_that_only_look_local(self):
        hosts = "localhost.page.example", "127.0.0.1.page.example", "notlocalhost"
        await self.expect(REFUSED, [{"host": host} for host in hosts])
        await self.expect(REFUSED, [{"host": "page.example"}], admin_api_key="k", host="localhost")

    async def test_only_programs_may_dial_the_wildcard_address(self):
        hosts = [{"host": "0.0.0.0:30000"}, {"host": "[::]:30000"}]
        await self.expect(PASSED, hosts)
        await self.expect(REFUSED, [host | BROWSER for host in hosts], method="GET", path="/health_generate")

    async def test_probes_may_dial_the_servers_own_address(self):
        flags = {"host": "0.0.0.0", "allowed_hosts": "gpu.example.", "address": "192.0.2.1"}
        await self.expect(PASSED, [{}, {"host": "gpu.example"}], **flags)
        await self.expect(REFUSED, [{"host": "192.0.2.2"}], **flags)

    async def test_other_hosts_need_a_key_a_public_address_or_the_flag(self):
        named = {"host": "gpu.example"}
        for flags in ({"api_key": "k"}, {"host": "0.0.0.0"}, {"allowed_hosts": "GPU.example"}, {"allowed_hosts": "*"}):
            await self.expect(PASSED, [named | KEY], **flags)
        await self.expect(REFUSED, [named], host="0.0.0.0", allowed_hosts="other.example")

    async def test_a_public_server_refuses_rebinding_and_images(self):
        await self.expect(REFUSED, [{"host": "page.example", "origin": "http://page.example"}], host="0.0.0.0")
        browser = {"host": "page.example"} | BROWSER  # after rebinding, it may add any key without sending Origin
        await self.expect(REFUSED, [browser, browser | KEY, {"referer": PAGE}], host="0.0.0.0", method="GET")
        await self.expect(PASSED, [browser | KEY], host="0.0.0.0", method="GET", admin_api_key="k")
        await self.expect(PASSED, [browser], host="0.0.0.0", method="GET", path="/health")

    async def test_an_allowed_origin_gets_cors(self):
        flags = {"allowed_origins": "HTTPS://page.example:443/, app://editor", "api_key": "k"}
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        for headers, method, status in ((asking, "OPTIONS", 200), ({}, "POST", 401), (KEY, "POST", PASSED)):
            response = await self.call({"origin": PAGE} | headers, method, **flags)
            self.assertEqual((response.status_code, response.headers["access-control-allow-origin"]), (status, PAGE))
        for headers, method in ((asking, "OPTIONS"), (KEY, "POST")):
            response = await self.call({"origin": "https://other.example"} | headers, method, **flags)
            self.assertIn(response.status_code, (400, REFUSED))
            self.assertNotIn("access-control-allow-origin", response.headers)
        await self.expect(PASSED, [{"origin": PAGE}], allowed_origins="*")
        await self.expect(PASSED, [{"origin": "file://"}, {"origin": "null"}], allowed_origins="file://,null")


if __name__ == "__main__":
    unittest.main()

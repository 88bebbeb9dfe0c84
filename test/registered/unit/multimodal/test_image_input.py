"""Image files in the forms that people send, and the sources that they may come from."""

import base64
import contextlib
import http.server
import io
import json
import random
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import PIL.Image

from benchmark.slice_config import PUBLISHED
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.vision import VisionConfig
from sgl_engram.multimodal import canvas, sources
from sgl_engram.multimodal.canvas import canvas_size, fitted_size, prepare_image
from sgl_engram.multimodal.errors import ImageError
from sgl_engram.multimodal.sources import ImageSources
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

REAL = msgspec.convert(json.loads(PUBLISHED.read_text())["vision_config"], VisionConfig)


def saved(mode, colour, kind, **options):
    file = io.BytesIO()
    PIL.Image.new(mode, (20, 20), colour).save(file, kind, **options)
    return file.getvalue()


RED = saved("RGB", "red", "PNG")


class TestCanvas(unittest.TestCase):
    def test_published_sizes(self):
        cases = [
            ((100, 100), (546, 546), (546, 546), 184),
            ((640, 480), (644, 490), (644, 483), 206),
            ((1920, 1080), (1708, 966), (1708, 961), 968),
            ((10, 20000), (42, 21462), (11, 21462), 1024),
        ]
        for size, expected, fitted, tokens in cases:
            self.assertEqual(canvas_size(*size, REAL), expected)
            self.assertEqual((fitted_size(*size, expected), REAL.span_length(*expected)), (fitted, tokens))

    def test_any_size_gets_whole_patches_within_the_budget(self):
        draw = random.Random(0)
        for _ in range(5000):
            size = canvas_size(int(2 ** draw.uniform(0, 16)), int(2 ** draw.uniform(0, 16)), REAL)
            self.assertTrue(all(side > 0 and side % 14 == 0 for side in size))
            self.assertLessEqual(REAL.span_length(*size), 1024)

    def test_resizing_in_bands_gives_pillows_bits(self):
        draw = np.random.default_rng(0)
        for width, height in [
            (1920, 1080),
            (1080, 2400),
            (1080, 1920),
            (530, 520),
            (1400, 700),
            (700, 711),
            (20, 9000),
        ]:
            picture = PIL.Image.fromarray(draw.integers(256, size=(height, width, 3), dtype=np.uint8))
            size = fitted_size(width, height, canvas_size(width, height, REAL))
            expected = picture.resize(size, PIL.Image.Resampling.BICUBIC)
            self.assertTrue(canvas.resize(picture, size).tobytes() == expected.tobytes(), (width, height))

    def test_formats_and_modes(self):
        cases = [
            (saved("L", 200, "PNG"), (200, 200, 200)),
            (saved("I;16", 200 * 257, "PNG"), (200, 200, 200)),
            (saved("LA", (200, 255), "PNG"), (200, 200, 200)),
            (saved("RGBA", (0, 0, 255, 255), "PNG"), (0, 0, 255)),
            (saved("P", (255, 0, 0), "GIF"), (255, 0, 0)),
            (saved("CMYK", (255, 0, 0, 0), "JPEG"), (0, 255, 255)),
            (saved("RGB", (0, 255, 0), "WEBP", lossless=True), (0, 255, 0)),
        ]
        for data, colour in cases:
            self.assertEqual(tuple(prepare_image(data, REAL).pixels[:3]), colour)

    def test_transparency_is_blended_onto_near_white(self):
        clear = (253, 253, 253)
        cases = [
            (saved("RGBA", (0, 255, 0, 0), "PNG"), clear),
            (saved("RGBA", (0, 0, 255, 51), "PNG"), (202, 202, 253)),
            (saved("RGBA", (0, 255, 0, 0), "WEBP", lossless=True), clear),
            (saved("LA", (0, 0), "PNG"), clear),
            (saved("P", 0, "GIF", transparency=0), clear),
            (saved("P", 0, "PNG", transparency=b"\x33"), (202, 202, 202)),
            (saved("RGB", (1, 2, 3), "PNG", transparency=(1, 2, 3)), clear),
            (saved("RGB", (1, 2, 3), "PNG", transparency=(1, 2, 4)), (1, 2, 3)),
            (saved("L", 7, "PNG", transparency=7), clear),
            (saved("I;16", 700, "PNG", transparency=700), clear),
        ]
        self.assertEqual([tuple(prepare_image(data, REAL).pixels[:3]) for data, _ in cases], [c for _, c in cases])

    def test_an_image_is_turned_upright(self):
        def prepared(pixels, kind="PNG", **options):
            PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind, lossless=True, **options)
            return prepare_image(file.getvalue(), REAL)

        upright = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
        across = upright.swapaxes(0, 1)
        stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
        stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
        expected, exif = prepared(upright), PIL.Image.Exif()
        for exif[0x0112], pixels in enumerate(stored, 1):
            for kind in ("PNG", "WEBP"):
                self.assertEqual(prepared(pixels, kind, exif=exif).digest, expected.digest, (exif[0x0112], kind))
            self.assertEqual(prepared(pixels, "JPEG", exif=exif).width, expected.width)
        self.assertEqual(prepared(upright, exif=b"Exif\0\0damaged").digest, expected.digest)

    def test_what_is_not_an_image(self):
        for data, message in [(b"", "PNG, JPEG"), (saved("RGB", "red", "BMP"), "PNG, JPEG"), (RED[:50], "damaged")]:
            with self.assertRaisesRegex(ImageError, message):
                prepare_image(data, REAL)
        with mock.patch.object(canvas, "MAX_PIXELS", 399), self.assertRaisesRegex(ImageError, "399 pixels"):
            prepare_image(RED, REAL)


@contextlib.contextmanager
def mock_host():
    """Yields its host:port, and the paths that it has been asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            route, _, target = self.path.partition("?")
            self.send_response({"/red": 200, "/drip": 200, "/to": 302}.get(route, 404))
            self.send_header("Location", target or self.path)
            self.end_headers()
            with contextlib.suppress(OSError):
                for piece in [b"x"] * 100 if route == "/drip" else [RED]:
                    self.wfile.write(piece)
                    time.sleep(0.02 * (route == "/drip"))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


class TestSources(unittest.TestCase):
    def assert_refused(self, allowed, source, message):
        with self.assertRaisesRegex(ImageError, message):
            allowed.read(source)

    def test_inline_forms(self):
        wrapped = base64.encodebytes(RED).decode().replace("\n", "\r\n")
        bare = base64.urlsafe_b64encode(RED).decode().rstrip("=")
        for source in (f"data:image/png;base64,{wrapped}", f" DATA:image/PNG;BASE64,{bare}\n", bare):
            self.assertEqual(ImageSources().read(source), RED)
        for source in (wrapped, f"data:image/png; base64, {bare}"):
            self.assertEqual(ImageSources().read(source), RED)
        jpeg = saved("RGB", "red", "JPEG")
        self.assertEqual(ImageSources().read(base64.b64encode(jpeg).decode()), jpeg)
        self.assert_refused(ImageSources(), "cat.png", "neither valid base64")

    def test_urls_need_their_host_allowed_at_every_redirect(self):
        with mock_host() as (first, asked), mock_host() as (second, asked_second):
            self.assert_refused(ImageSources(), f"http://{first}/red", "--allowed-media-domains")
            self.assert_refused(ImageSources(frozenset({"127.0.0.1"})), f"http://{first}/red", "not allowed")
            self.assertEqual(asked, [])
            allowed = ImageSources(frozenset({first}))
            self.assertEqual(allowed.read(f"HTTP://{first}/to?/red"), RED)
            self.assert_refused(allowed, f"http://{first}/to?http://{second}/red", "not allowed")
            self.assert_refused(allowed, f"http://{first}@{second}/red", "not allowed")
            self.assert_refused(allowed, f"http://{first}/to?ftp://{first}/red", "not a valid")
            for broken in ("http://", "http://a:b/", "http://[::1/", "http://xn--/", "http://a/\ud800", "http:a"):
                self.assert_refused(allowed, broken, "not a valid|not allowed")
            with mock.patch.dict("os.environ", HTTP_PROXY=f"http://{second}", NO_PROXY="", no_proxy=""):
                self.assertEqual(allowed.read(f"http://{first}/red"), RED)
            self.assertEqual(asked_second, [])

    def test_an_ipv6_address_without_a_port_is_dialled_whole(self):
        with mock.patch("anyio.connect_tcp", side_effect=OSError) as dial:
            self.assert_refused(ImageSources(frozenset({"[::1]"})), "http://[::1]/red", "could not be fetched")
        self.assertEqual((dial.call_args.kwargs["remote_host"], dial.call_args.kwargs["remote_port"]), ("::1", 80))

    def test_entries_that_allow_nothing_are_pointed_out(self):
        hosts = "good.example, https://a.example,*.b.example"
        with self.assertLogs("sgl_engram") as logs:
            ImageSources.from_args(ServerArgs(allowed_media_domains=hosts, allowed_local_media_path=__file__))
        self.assertRegex(logs.output[0], r"nothing: \['https://a.example', '\*.b.example'\]")
        self.assertIn("is not a folder", logs.output[1])

    def test_fetches_are_limited(self):
        with mock_host() as (host, _):
            allowed = ImageSources(frozenset({host}))
            self.assert_refused(allowed, f"http://{host}/gone", "status 404")
            self.assert_refused(allowed, f"http://{host}/to", "redirects more than")
            with mock.patch.object(sources, "MAX_BYTES", 10):
                self.assert_refused(allowed, f"http://{host}/red", "at most")
            with mock.patch.object(sources, "FETCH_SECONDS", 0.2):
                self.assert_refused(allowed, f"http://{host}/drip", "took over 0.2 s")

    def test_paths_stay_inside_the_allowed_folder(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        (folder := root / "open").mkdir()
        for file in (folder / "a b.png", root / "secret.png"):
            file.write_bytes(RED)
        (folder / "link.png").symlink_to(root / "secret.png")
        self.assert_refused(ImageSources(), str(folder / "a b.png"), "local paths are off")
        allowed = ImageSources(folder=folder)
        self.assertEqual(
            [allowed.read(str(folder / "a b.png")), allowed.read((folder / "a b.png").as_uri())], [RED] * 2
        )
        for name in ("../secret.png", "link.png", "missing.png", "", "a\0"):
            self.assert_refused(allowed, f"{folder}/{name}", "not that of a readable file")


if __name__ == "__main__":
    unittest.main()

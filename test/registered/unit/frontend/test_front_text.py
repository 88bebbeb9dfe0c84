"""Tokenizing, detokenizing and finding stops."""

import json
import random
import re
import tempfile
import unittest
from pathlib import Path

import tokenizers

from sgl_engram.configs.errors import StartupError
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.stops import StopRegex, StopScanner, StopString
from sgl_engram.frontend.tokenizer import Detokenizer, Tokenizer
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

FILE = TINY_CHECKPOINT / "tokenizer.json"


class TokenizerTest(unittest.TestCase):
    tokenizer = Tokenizer(FILE)
    library = tokenizers.Tokenizer.from_file(str(FILE))

    def saved(self, content):
        file = Path(self.enterContext(tempfile.TemporaryDirectory())) / "tokenizer.json"
        file.write_bytes(content)
        return file

    def test_pieces_join_up_to_what_the_library_decodes(self):
        generator = random.Random(0)
        pools = [range(260), range(1540)]  # single bytes, which seldom make characters; and all ids and a few more
        for case in range(600):
            tokens, skip = generator.choices(pools[case % 2], k=generator.randrange(30)), case % 3 == 0
            detokenizer = Detokenizer(self.tokenizer, skip)
            expected = self.library.decode(tokens, skip_special_tokens=skip)
            self.assertEqual("".join(map(detokenizer.step, tokens)) + detokenizer.flush(), expected)
            self.assertEqual(self.tokenizer.decode(tokens, skip), expected)

    def test_no_piece_splits_a_character(self):
        text = "naïve 漢字 🦜\r\n\0"
        pieces = list(map(Detokenizer(self.tokenizer, True).step, self.tokenizer.encode(text)))
        self.assertIn("", pieces)
        self.assertEqual("".join(pieces), text)

    def test_a_bom_crlf_and_saved_truncation_change_nothing(self):
        edited = tokenizers.Tokenizer.from_file(str(FILE))
        edited.enable_truncation(2)
        file = self.saved(edited.to_str(pretty=True).replace("\n", "\r\n").encode("utf-8-sig"))
        self.assertEqual(Tokenizer(file).encode("one two three four"), self.library.encode("one two three four").ids)

    def test_bad_files_stop_the_start(self):
        other_kind = json.dumps(json.loads(FILE.read_bytes()) | {"decoder": None}).encode()
        for content, cause in (
            (b"{", "not valid JSON"),
            (b'{"decoder": {"type": "ByteLevel"}}', "Cannot read"),
            (other_kind, "byte-level"),
        ):
            with self.assertRaisesRegex(StartupError, cause):
                Tokenizer(self.saved(content))


def scan(stops, pieces, keep_stop=False):
    """The pieces released, and the stop that was found."""
    scanner, released = StopScanner(stops, keep_stop), []
    for piece in pieces:
        released.append(scanner.feed(piece))
        if scanner.matched is not None:
            break
    return [*released, scanner.flush()], scanner.matched


class StopsTest(unittest.TestCase):
    def test_equals_searching_the_whole_text_after_each_piece(self):
        generator = random.Random(1)

        def word(shortest, longest):
            return "".join(generator.choices("abc", k=generator.randint(shortest, longest)))

        for _ in range(1500):
            strings = [word(1, 6) for _ in range(generator.randint(0, 3))]
            patterns = generator.sample(["ab+c", "c[ab]{3}c", "(?<=aa)cb", "^cc", "ba(?=cc)"], generator.randint(0, 2))
            pieces, keep_stop = [word(0, 3) for _ in range(12)], generator.random() < 0.5
            expected = "".join(pieces), None
            for count in range(1, len(pieces) + 1):
                text = "".join(pieces[:count])
                if spans := [m.span() for p in strings + patterns if (m := re.search(p, text))]:
                    start, end = min(spans)
                    expected = text[: end if keep_stop else start], text[start:end]
                    break
            released, matched = scan([*map(StopString, strings), *map(StopRegex, patterns)], pieces, keep_stop)
            self.assertEqual(("".join(released), matched), expected, (strings, patterns, pieces))

    def test_only_what_may_begin_a_stop_is_held_back(self):
        for stop in (StopString("END"), StopRegex("EN[D]")):
            self.assertEqual(scan([stop], ["a E", "N", "d E"]), (["a ", "", "ENd ", "E"], None))

    def test_a_stop_is_found_after_much_text(self):
        released, matched = scan([StopRegex(r"(?<=x)y+z")], ["x" * 100] * 10 + ["y" * 100] * 10 + ["z"])
        self.assertEqual(("".join(released), matched), ("x" * 1000, "y" * 1000 + "z"))

    def test_a_regex_that_backtracks_runs_out_of_time(self):
        with self.assertRaises(TimeoutError):
            scan([StopRegex("(a|aa)+$")], ["a" * 80 + "b"])

    def test_bad_regexes_are_refused(self):
        for pattern in ("(", "a*", "(a{999}){999}", "(?x)a{9#\n9}", "(?r)a", "(" * 500 + ")" * 500):
            with self.subTest(pattern[:20]), self.assertRaisesRegex(RequestError, "stop_regex"):
                StopRegex(pattern)


if __name__ == "__main__":
    unittest.main()

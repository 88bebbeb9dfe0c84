"""The README's commands and examples, run as they are written, and what the docs point to."""

import json
import os
import re
import shlex
import subprocess
import sys
import unittest
from pathlib import Path

from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci
from testkit.server import launch_command
from testkit.suites import find_test_files

register_cpu_ci(est_time=7, suite="base-b-test-cpu")

README = (REPOSITORY / "README.md").read_text()


def blocks(language):
    return [block.replace("\\\n", "") for block in re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)]


class TestReadme(unittest.TestCase):
    def setUp(self):
        self.serve, self.ask, self.serve_published = blocks("bash")  # so that a new block needs a new test

    @unittest.skipUnless(Path(sys.prefix) == REPOSITORY / ".venv", "the script would install an environment")
    def test_the_first_command_and_then_the_first_request(self):
        script, *flags = shlex.split(self.serve, comments=True)
        with launch_command([REPOSITORY / script, *flags, "--port", 0]) as server:
            curl = self.ask.replace("http://127.0.0.1:30000", server.url)
            answer = subprocess.check_output(curl, shell=True, env=os.environ | {"no_proxy": "*"})
        self.assertIn("v41-nano", json.loads(answer)["choices"][0]["message"]["content"])

    def test_the_published_model_takes_no_flags_but_those_of_its_machine(self):
        """test_placement_choice.py plans for each of those."""
        self.assertEqual(shlex.split(self.serve_published)[1:], ["--model-path", "DIR"])

    def test_the_python_example(self):
        (example,) = blocks("python")
        printed = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=True).stdout
        self.assertIn("1, 2, 3, 4, 5", printed)

    def test_every_test_that_the_docs_name_exists(self):
        files = find_test_files(REPOSITORY / "test")
        pages = "".join(page.read_text() for page in REPOSITORY.glob("docs/*.md"))
        named = re.findall(r"`(test_\w+\.py)(?:::(\w+))?`", pages)
        self.assertGreater(len(named), 50)
        for file, test in named:
            self.assertIn(f"def {test}(" if test else "def test_", files[file].read_text(), file)

    def test_every_link_between_the_docs_leads_somewhere(self):
        beside_the_code = [REPOSITORY / folder / "README.md" for folder in ("benchmark", "test", "scripts/nano")]
        for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), *beside_the_code]:
            for path, heading in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name} links to {path}")
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
                anchors = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
                self.assertIn(heading, [*anchors, ""], f"{page.name} links to {path}")


if __name__ == "__main__":
    unittest.main()

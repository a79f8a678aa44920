"""The commands that the pages show. `.ci/run` also runs those that install something."""

import re
import shlex

import pytest

from tests.docs.pages import ROOT, block
from tpu_moe import cli


@pytest.mark.slow
def test_check_prints_what_the_page_shows(capsys, set_versions):
    set_versions(None, None)
    command, _, *shown = block("docs/cli.md", "$ tpu-moe check").splitlines()
    assert cli.main(shlex.split(command)[2:]) == 0
    printed = capsys.readouterr().out.splitlines()[1:]
    assert [re.sub(r"error \S+", "", line) for line in printed] == [
        re.sub(r"error \S+", "", line) for line in shown
    ]


def test_granite_gives_the_install_command_of_its_page():
    install = block("docs/examples.md", "python examples/granite.py").splitlines()[0]
    assert install in (ROOT / "examples" / "granite.py").read_text("utf-8").splitlines()

"""The code blocks of the README, the changelog and docs/. As a script it prints one, for CI to run:

python tests/docs/pages.py docs/examples.md "some text that only this block holds"
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def blocks(page, language=None):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for its_language, code in found if language in (None, its_language)]


def block(page, text):
    matches = [code for code in blocks(page) if text in code]
    if len(matches) != 1:
        raise LookupError(f"{len(matches)} blocks of {page} hold {text!r}; pass text that exactly one holds")
    return matches[0]


if __name__ == "__main__":
    print(block(*sys.argv[1:]), end="")

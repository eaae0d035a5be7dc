"""Reads the code blocks of the docs. A first line of `# NAME.py` or `# NAME.yaml` gives a block's file name."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
TUTORIAL = "docs/tutorial.md"


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def read_code_blocks(name):
    """Skip blocks without a language, which are diagrams."""
    return [(language, code) for language, code in CODE_BLOCK_PATTERN.findall(read_page(name)) if language]


def parse_file_name(code):
    match = re.match(r"# (\w+\.(?:py|yaml))\n", code)
    return match and match[1]

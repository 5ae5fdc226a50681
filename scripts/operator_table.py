"""Rewrites the manual's operator table from the code: .venv/bin/python scripts/operator_table.py"""

import re
from pathlib import Path

from gpu.graph.operators import FAMILIES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
_HEADING = "| on the GPU | except |\n| --- | --- |\n"


def with_table(page: str) -> str:
    rows = (
        f"| {', '.join(f'`{name}`' for name in family.operators)} | {family.limits} |\n"
        for family in FAMILIES
    )
    table = _HEADING + "".join(rows).replace("|  |", "| |")
    return re.sub(re.escape(_HEADING) + r"(\|.*\n)*", lambda _: table, page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))

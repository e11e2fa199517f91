"""The data files that notebooks and pages read."""

from typing import Any

import yaml

from ..files.bundled import DATA


def published(key: str) -> Any:
    """Published figures, with their sources."""
    return yaml.safe_load((DATA / "published.yaml").read_text(encoding="utf-8"))[key]


def index_layout() -> dict[str, Any]:
    """The disputes that the index opens with, and the groups of reports that follow."""
    return yaml.safe_load((DATA / "index.yaml").read_text(encoding="utf-8"))

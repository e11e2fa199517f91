"""What stands behind a model of hardware. It holds for that model alone, and not for a changed copy."""

from dataclasses import fields
from typing import Any

DEFINED_BY_USER = "none: defined by the user"
_CHANGED = "none: changed from the model that had some"


class _Evidence(str):
    """Text that remembers what it was said of, since `dataclasses.replace` hands it on to any copy."""

    subjects: dict[str, object]


def evidence_for(text: str, role: str, subject: object) -> str:
    """`text`, now tied to `subject`; or no evidence, if something else had that `role` when it was written."""
    if text.startswith("none"):
        return text
    subjects = text.subjects if isinstance(text, _Evidence) else {}
    if subjects.get(role, subject) != subject:
        return _CHANGED
    tied = _Evidence(text)
    tied.subjects = subjects | {role: subject}
    return tied


def tie_evidence(spec: Any) -> None:
    """Tie a new frozen dataclass's `evidence` to those of its fields that change a result."""
    if not spec.evidence.startswith("none"):
        settings = [getattr(spec, each.name) for each in fields(spec) if each.name not in ("name", "evidence")]
        object.__setattr__(spec, "evidence", evidence_for(spec.evidence, "settings", settings))

"""Our training results beside the published ones."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from ..statistics import estimate
from .long_effects import minus

MATERIAL = 0.02  # of what quantizing costs in the same runs
NOT_RUN = "not run"
IMMATERIAL = "no material effect here"

Claim = Mapping[str, Any]
Losses = Mapping[str, pd.Series]  # each arm's loss, by seed


def _cost_of_quantizing(claim: Claim, losses: Losses) -> float:
    """What the claim's yardstick, or else its better arm, costs. NaN unless that is clearly above 0."""
    yardstick = claim.get("yardstick", claim["better"])
    if not {"unquantized", yardstick} <= losses.keys():
        return float("nan")
    cost = estimate(minus(losses[yardstick], losses["unquantized"]))
    return cost.mean if cost.low > 0 else float("nan")


def _judged(claim: Claim, losses: Losses) -> dict[str, Any]:
    differences = minus(losses[claim["worse"]], losses[claim["better"]])
    lead = estimate(differences)
    cost = _cost_of_quantizing(claim, losses)
    if pd.isna(lead.mean):
        verdict = "diverged"
    elif max(abs(lead.low), abs(lead.high)) < MATERIAL * cost:
        verdict = IMMATERIAL
    else:
        verdict = lead.verdict("agrees", "disagrees", "too close to call")
    return {"ours": verdict, **vars(lead), "seeds": len(differences), "cost_of_quantizing": cost}


def judge_claims(claims: Iterable[Claim], experiments: Mapping[str, Losses]) -> pd.DataFrame:
    """A row for each claim, with our `worse` minus `better` in nats, and what its sign and size say.

    Each claim is judged once, by the first experiment that has both of its arms. Each interval is a 95% one by itself.
    """
    rows = []
    for claim in claims:
        row = {
            "source": claim["source"] if claim["checked"] else f"{claim['source']} (second-hand)",
            "published": f"{claim['finding']} ({claim['setting']})",
            "our_pair": f"{claim['better']} below {claim['worse']}",
            "ours": NOT_RUN,
        }
        for name, losses in experiments.items():
            if {claim["better"], claim["worse"]} <= losses.keys():
                row |= _judged(claim, losses) | {"experiment": name}
                break
        rows.append(row | {"url": claim["url"]})
    return pd.DataFrame(rows)


def beside_published(claims: Iterable[Claim], losses: Losses) -> pd.DataFrame:
    """`judge_claims` for one experiment."""
    return judge_claims(claims, {"": losses})


def tally(compared: pd.DataFrame) -> str:
    """A sentence on the rows of `judge_claims`, naming each finding for which our pair goes the other way."""
    tested = compared[compared.ours != NOT_RUN]
    if tested.empty:
        return "No published finding speaks of these variants."
    phrases = {
        "agrees": "agree with {}",
        "disagrees": "disagree with {}",
        IMMATERIAL: "find no material effect for {}",
        "too close to call": "cannot call {}",
        "diverged": "diverged for {}",
    }
    counts = tested.ours.value_counts()
    *others, last = [phrase.format(counts[verdict]) for verdict, phrase in phrases.items() if verdict in counts]
    parts = f"{', '.join(others)} and {last}" if others else last
    sentence = f"Of the published findings, these runs {parts}."
    against = tested.published[tested.ours == "disagrees"].unique()
    return f"{sentence} They do not find that {', nor that '.join(against)}." if len(against) else sentence

"""Long training runs as data: the CSV files of `data/measurements/`, each row with all of its run's settings."""

import subprocess
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd

from ..base.names import look_up
from ..files.bundled import DATA, ROOT
from ..files.corpus import STANDARD_LIBRARY, read_corpus
from ..specs.recipes import Recipe, dosed, get_recipe
from .compare import compare
from .comparison import LABELS, Comparison
from .language.training import Training

MEASURES = ["held_out", "averaged"]
SETTINGS = [
    "width", "depth", "context", "batch", "rate", "ending_steps", "held_out_batches",
    "warm_steps", "warm_batch", "warm_rate",
]  # fmt: skip


def read_measurements(name: str) -> pd.DataFrame:
    """One of our files, by its name without `.csv`."""
    files = {file.stem: file for file in sorted((DATA / "measurements").glob("*.csv"))}
    return pd.read_csv(look_up("file of measurements", name, files), dtype={"commit": str}).fillna({"against": ""})


def _recipe_of(row: Any) -> Recipe:
    return dosed(row.recipe, row.against, row.dose, alone=row.alone) if row.against else get_recipe(row.recipe)


def _settings_of(training: Training) -> dict[str, Any]:
    settings = {name: getattr(training, name) for name in SETTINGS}
    return settings | {
        "warm_batch": training.warm_batch or training.batch,
        "warm_rate": training.warm_rate or training.rate,
    }


def comparison_of(rows: pd.DataFrame) -> Comparison:
    """Rows of one file that share their settings, as `compare` would have returned them."""
    if len(rows[SETTINGS].drop_duplicates()) != 1:
        raise ValueError("These rows were trained with several settings. Select one, such as one width.")
    return Comparison(rows[LABELS + MEASURES].reset_index(drop=True))


def stored_runs(name: str, training: Training, arms: Mapping[str, str | Recipe]) -> pd.DataFrame:
    """The rows of a file that differ from `training` only in their lengths, and whose recipe is one of `arms`.

    They take the names in `arms`. An arm that the file lacks has no rows.
    """
    rows = read_measurements(name)
    is_ours = training.corpus.name == STANDARD_LIBRARY and training.pretrained is None
    rows = rows[(rows[SETTINGS] == pd.Series(_settings_of(training))).all(axis=1) & is_ours]
    recipes = {row.arm: _recipe_of(row) for row in rows.drop_duplicates("arm").itertuples()}
    matches = [
        rows[rows.arm == stored].assign(arm=arm)
        for arm, recipe in arms.items()
        for stored in recipes
        if recipes[stored] == get_recipe(recipe)
    ]
    return pd.concat(matches, ignore_index=True) if matches else rows.iloc[:0]


def _commit() -> str:
    """Of this code, or for an installed copy its version."""
    if not (ROOT / ".git").exists():
        return f"version {version('fewbits')}"
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()


def measure_again(rows: pd.DataFrame, **where: Any) -> pd.DataFrame:
    """The same rows with their losses measured now. `where` is `compare`'s `workers`, `cache` and `scheduler`."""
    commit = _commit()
    measured = []
    for (corpus, *_), shared in rows.groupby(["corpus", *SETTINGS], sort=False):
        text = read_corpus(corpus)
        settings: Any = shared[SETTINGS].to_dict("records")[0]
        training = Training(text, tuple(shared.step.tolist()), **settings)
        for _, alike in shared.groupby(shared.arm.map(shared.groupby("arm").seed.agg(frozenset)), sort=False):
            arms = {row.arm: _recipe_of(row) for row in alike.drop_duplicates("arm").itertuples()}
            runs = compare(training, arms, alike.seed.unique().tolist(), **where)
            if runs.errors:
                raise RuntimeError(runs.describe_failures())
            fresh = alike.drop(columns=MEASURES).join(runs.table.set_index(LABELS), on=LABELS)
            measured.append(fresh.assign(corpus_sha256=text.sha256[:12], commit=commit))
    return pd.concat(measured).loc[rows.index, rows.columns]

"""Where the notebooks, data and manual that come with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE if (PACKAGE / "notebooks").is_dir() else PACKAGE.parents[1]  # a wheel, or a checkout
NOTEBOOKS = ROOT / "notebooks"
DATA = ROOT / "data"
DOCS = ROOT / "docs"

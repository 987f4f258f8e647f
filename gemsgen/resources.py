"""Where the files that ship with gemsgen are, in a wheel and in a checkout."""

from pathlib import Path

SOURCE = Path(__file__).parent
_ROOT = SOURCE if (SOURCE / "templates").is_dir() else SOURCE.parent

RUNTIME = SOURCE / "runtime"
TEMPLATES = _ROOT / "templates"
BUILT_IN_SPECS = _ROOT / "specs"
BUILT_IN_PACKAGE = _ROOT / "generated"
FUSED_SPECS = BUILT_IN_SPECS / "fused.toml"

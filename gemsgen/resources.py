"""Where the files that ship with gemsgen are, in a wheel and in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

RUNTIME = _PACKAGE / "runtime"
TEMPLATES = _ROOT / "templates"
BUILT_IN_SPECS = _ROOT / "specs"
FUSED_SPECS = BUILT_IN_SPECS / "fused.toml"

"""Finds the bundled presets."""

from pathlib import Path

import noisyrl.presets


def list_presets() -> dict[str, Path]:
    """Maps each preset's name, <environment>/<algorithm>, to its file."""
    files = sorted(Path(noisyrl.presets.__file__).parent.glob("*/*.yaml"))
    return {f"{file.parent.name}/{file.stem}": file for file in files}

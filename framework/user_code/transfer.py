"""Transfers the user's local modules to a worker, whose machine may not have their files."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from noisyrl.framework.user_code.modules import classify_module, is_installed
from noisyrl.framework.user_code.plugins import find_user_files, import_plugins


class SourceFile(NamedTuple):
    file: Path
    content: bytes


@dataclass(frozen=True)
class UserCode:
    search_path: list[str]
    plugins: list[str]
    sources: dict[str, SourceFile]  # by module name

    @classmethod
    def collect(cls, plugins: list[str]) -> "UserCode":
        """Reads every imported local module: the plugins, and whatever they or the script import."""
        files = find_user_files(name for name in list(sys.modules) if classify_module(name) == "local")
        sources = {
            name: SourceFile(file, file.read_bytes())
            for name, file in files.items()
            if file.suffix == ".py" and file.is_file()
        }
        return cls([str(Path(directory).absolute()) for directory in sys.path], plugins, sources)

    def install(self, copy_directory: Path) -> None:
        """Imports the plugins from the driver's paths if identical files exist there, and otherwise from copies.

        The original paths are preferred, since adjacent data files are found too.
        """
        if all(file.is_file() and file.read_bytes() == content for file, content in self.sources.values()):
            sys.path += [directory for directory in self.search_path if directory not in sys.path]
            import_plugins(self.plugins)
            return
        for name, (file, content) in self.sources.items():
            stem = copy_directory.joinpath(*name.split("."))
            copy = stem / file.name if file.name == "__init__.py" else stem.with_name(f"{stem.name}.py")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        # The copies precede everything but installed packages, so a stale file in the working directory is ignored.
        sys.path[:] = [*filter(is_installed, sys.path), str(copy_directory), *sys.path]
        importlib.invalidate_caches()
        names = {str(source.file): name for name, source in self.sources.items()}
        import_plugins(names.get(plugin, plugin) for plugin in self.plugins)

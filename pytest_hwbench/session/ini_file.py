"""The settings of the file that pytest would read, for a command that starts no pytest."""

import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import iniconfig

from pytest_hwbench.errors import HwbenchError

_NAMES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)
"""In pytest's order. The first four count even if they are empty."""
_SWITCHES = {
    **dict.fromkeys(["y", "yes", "t", "true", "on", "1"], True),
    **dict.fromkeys(["n", "no", "f", "false", "off", "0"], False),
}


@dataclass(frozen=True)
class IniFile:
    """A project's settings for pytest. With no path, there are none."""

    path: Path | None = None
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def nearest(cls, folder: Path) -> "IniFile":
        """Failing a file with settings, a pyproject.toml still marks the project's root."""
        files = [each / name for each in [folder, *folder.parents] for name in _NAMES]
        files = [file for file in files if file.is_file()]
        for file in files:
            if (values := _section(file)) is not None:
                return cls(file, values)
        return cls(next((file for file in files if file.name == "pyproject.toml"), None))

    @classmethod
    def at(cls, file: Path) -> "IniFile":
        return cls(file, _section(file) or {})

    def text(self, name: str) -> str | None:
        value = self.values.get(name)
        return "\n".join(map(str, value)) if isinstance(value, list) else value and str(value)

    def lines(self, name: str) -> list[str] | None:
        text = self.text(name)
        return None if text is None else [x.strip() for x in text.splitlines() if x.strip()]

    def words(self, name: str) -> list[str]:
        value = self.values.get(name, [])
        try:
            return list(map(str, value)) if isinstance(value, list) else shlex.split(str(value))
        except ValueError as error:
            raise HwbenchError(f"{self.path}: {name}: {error}") from None

    def switch(self, name: str) -> bool:
        text = str(self.values.get(name, False)).strip().lower()
        if text not in _SWITCHES:
            raise HwbenchError(f"{self.path}: {name} must be true or false, not {text!r}")
        return _SWITCHES[text]


def _section(file: Path) -> dict[str, Any] | None:
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix == ".toml":
            tables = tomllib.loads(text)
            found = (tables.get("tool", {}) if file.name == "pyproject.toml" else tables).get(
                "pytest"
            )
            found = found and found.get("ini_options", found)
        else:
            sections = iniconfig.IniConfig(file, text).sections
            found = sections.get("tool:pytest" if file.suffix == ".cfg" else "pytest")
    except (OSError, ValueError, iniconfig.ParseError) as error:
        raise HwbenchError(f"{file} can't be read: {error}") from None
    return None if found is None and file.name not in _NAMES[:4] else dict(found or {})

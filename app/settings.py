"""A workspace's settings: `adframe.toml`, then `ADFRAME_*` variables, then flags. The later wins."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError
from pydantic_settings.sources import InitSettingsSource

from app.faults import describe_faults
from index.config import Config, Section
from index.workspace import Workspace
from scheduler.manager import Rebuilds
from scheduler.schedule import Schedule
from towers.errors import InputError

FILE = "adframe.toml"
FORMAT = 1


class Limits(Section):
    body_bytes: int = Field(default=16 * 2**20, ge=1)
    admin_body_bytes: int = Field(default=64 * 2**20, ge=1)
    batch: int = Field(default=32, ge=1)
    queue: int = Field(default=2048, ge=1)
    wait_seconds: float = Field(default=0.5, gt=0)  # a request that would wait longer is refused at once
    deadline_seconds: float = Field(default=5, gt=0)  # one that has waited longer is dropped


class Settings(BaseSettings, Config):
    model_config = SettingsConfigDict(env_prefix="ADFRAME_", env_nested_delimiter="__", env_ignore_empty=True)

    format: int = FORMAT
    device: str = "auto"
    precision: Literal["float32", "half"] = "float32"
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    workers: int = Field(default=1, ge=1)
    access_log: bool = False
    admin_token: SecretStr | None = None
    api_token: SecretStr | None = None
    limits: Limits = Limits()
    schedule: Schedule = Schedule()
    rebuilds: Rebuilds = Rebuilds()

    def config(self) -> Config:
        return Config(**{name: getattr(self, name) for name in Config.model_fields})


def load_settings(root: Path, flags: Mapping[str, Any] | None = None) -> Settings:
    """`flags` are nested like the file. One that is None was not given."""
    path = root / FILE
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{root} is not a workspace, since it has no {FILE}: make one with `adframe init`") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if isinstance(found := written.get("format"), int) and found > FORMAT:
        raise InputError(f"{path} has format {found}, and this release reads up to {FORMAT}: upgrade adframe")

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            timing = {**env_settings().get("schedule", {})}.keys() & {"every_seconds", "cron"}
            if timing and isinstance(written.get("schedule"), dict):  # one replaces the other
                written["schedule"] |= {"every_seconds": None, "cron": None}
            return init_settings, env_settings, InitSettingsSource(settings_cls, written)

    try:
        return Layered(**{name: value for name, value in (flags or {}).items() if value is not None})
    except ValidationError as error:
        raise InputError(f"{path}, an ADFRAME_ variable or a flag: {describe_faults(error)}") from None
    except SettingsError as error:
        raise InputError(f"an ADFRAME_ variable cannot be read: {error}") from None


def open_workspace(root: Path, settings: Settings) -> Workspace:
    return Workspace(root, settings.config())

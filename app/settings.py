"""A workspace's settings: `adframe.toml`, then `ADFRAME_*` variables, then flags. The later wins."""

import contextlib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError
from pydantic_settings.sources import InitSettingsSource

from app.faults import describe_faults
from app.variables import PREFIX, check_variables
from index.config import Config
from index.errors import check_format
from index.workspace import CATALOG, MOVED_CATALOG, Workspace, connect, forget_moved_users
from scheduler.batcher import Limits
from scheduler.rebuilds.schedule import Rebuilds, Schedule
from towers.errors import InputError

FILE = "adframe.toml"
BACKUP_FILE = "backup.json"
FORMAT = 1
SHARED_SETTINGS = "settings"  # the document in which a fleet's catalogue keeps the text of the file


class Settings(BaseSettings, Config):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True)

    format: int = FORMAT
    device: str = "auto"
    precision: Literal["float32", "half"] = "float32"
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    workers: int | None = Field(default=None, ge=1)  # front ends; the default follows the cores
    # httptools takes a head of any size, and loses the body of a request that offers HTTP/2.
    http_parser: Literal["zttp", "h11"] = "zttp"
    access_log: bool = False
    admin_token: SecretStr | None = None
    catalog_token: SecretStr | None = None
    api_token: SecretStr | None = None
    require_api_token: bool = False  # the images set it, since they listen on every address
    limits: Limits = Limits()
    schedule: Schedule = Schedule()
    rebuilds: Rebuilds = Rebuilds()

    @field_validator("admin_token", "catalog_token", "api_token", mode="before")
    @classmethod
    def _trim(cls, token: Any) -> Any:
        """A secret that was made from a file ends in a line break, which no header can carry."""
        return (token.strip() or token) if isinstance(token, str) else token

    def check_guarded(self) -> None:
        if self.require_api_token and not (self.api_token and self.api_token.get_secret_value().strip()):
            raise InputError(
                "set ADFRAME_API_TOKEN to a long random text, or anyone who reaches this port can call /v1. "
                "If something in front checks callers, set ADFRAME_REQUIRE_API_TOKEN=false"
            )

    def config(self) -> Config:
        return Config(**{name: getattr(self, name) for name in Config.model_fields})


def load_settings(root: Path, flags: Mapping[str, Any] | None = None) -> Settings:
    """`flags` are nested like the file. One that is None was not given.

    In a fleet, a folder with no file takes the one that the catalogue keeps, so a new replica needs only variables.
    """
    path = root / FILE
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig") if path.exists() else _shared_text(root, flags))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if isinstance(found := written.get("format"), int):
        check_format(path, found, FORMAT)
    return layered_settings(path, written, flags)


def layered_settings(path: Path, written: dict[str, Any], flags: Mapping[str, Any] | None = None) -> Settings:
    """The variables and the flags over what is `written` in `path`."""
    check_variables(os.environ, Settings)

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
            schedule = env_settings().get("schedule")
            timed = isinstance(schedule, dict) and schedule.keys() & {"every_seconds", "cron"}
            if timed and isinstance(written.get("schedule"), dict):  # one replaces the other
                written["schedule"] |= {"every_seconds": None, "cron": None}
            return init_settings, env_settings, InitSettingsSource(settings_cls, written)

    try:
        layered = Layered(**{name: value for name, value in (flags or {}).items() if value is not None})
    except ValidationError as error:
        raise InputError(f"{path}, an ADFRAME_ variable or a flag: {describe_faults(error)}") from None
    except SettingsError as error:
        raise InputError(f"an ADFRAME_ variable cannot be read: {error}") from None
    return Settings.model_construct(layered.model_fields_set, **dict(layered))  # so that it can go to other processes


def open_workspace(root: Path, settings: Settings) -> Workspace:
    if (root / BACKUP_FILE).exists() and (root / CATALOG).exists():
        raise InputError(f"{root} is a backup, which using it would change: run `adframe restore {root} DIR`")
    workspace = Workspace(root, settings.config())
    # An empty catalogue would read the sources afresh, and so show again every ad that was paused or deleted.
    if workspace.database.remote and (root / CATALOG).exists() and not workspace.database.document(SHARED_SETTINGS):
        workspace.database.close()
        raise InputError(f"{root} has its own catalogue and database_url has none: run `adframe fleet move {root}`")
    if workspace.database.remote and (root / MOVED_CATALOG).exists() and workspace.database.document(SHARED_SETTINGS):
        forget_moved_users(root)
    return workspace


def url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _shared_text(root: Path, flags: Mapping[str, Any] | None) -> str:
    given = layered_settings(root / FILE, {}, flags)
    if not given.database_url:
        raise InputError(f"{root} is not a workspace, since it has no {FILE}: make one with `adframe init`")
    with contextlib.closing(connect(given.database_url, given.fleet)) as database:
        text = database.document(SHARED_SETTINGS)
    if text is None:
        raise InputError(
            f"{root} has no {FILE}, and database_url has no workspace: make one with `adframe init` or "
            "`adframe fleet move`"
        )
    root.mkdir(parents=True, exist_ok=True)
    return text

"""The pages for people: the console, and the API's reference. Neither loads anything from another host."""

import importlib.util
from pathlib import Path

from fastapi import APIRouter
from starlette.responses import FileResponse, RedirectResponse, Response

from index.errors import NotFoundError

router = APIRouter(include_in_schema=False)
_CONSOLE = Path(__file__).resolve().parents[2] / "console"
# Named here, since the system's own table may call a script text/plain, which browsers refuse to run.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_CONSOLE_POLICY = f"{_POLICY}; img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
_SWAGGER_POLICY = f"{_POLICY}; img-src 'self' data:"


@router.get("/")
def home() -> Response:
    return RedirectResponse("console")


@router.get("/console")
def console() -> Response:
    return _file(_CONSOLE / "index.html")


@router.get("/console/")
def console_with_slash() -> Response:
    """The page's links are relative, so it has one address."""
    return RedirectResponse("../console")


@router.get("/console/{name}")
def console_file(name: str) -> Response:
    return _asset(_CONSOLE, name)


@router.get("/docs")
def docs() -> Response:
    _swagger_folder()
    return _file(_CONSOLE / "swagger.html", _SWAGGER_POLICY)


@router.get("/docs/{name}")
def docs_file(name: str) -> Response:
    return _asset(_swagger_folder(), name)


def _swagger_folder() -> Path:
    """Looked for at each request, so that a machine without the package serves everything else."""
    package = importlib.util.find_spec("fastapi_offline")
    if package is None or package.origin is None:
        raise NotFoundError("/docs needs the package fastapi-offline; the document itself is at /openapi.json")
    return Path(package.origin).with_name("static")


def _asset(folder: Path, name: str) -> Response:
    for path in folder.iterdir():
        if path.name == name and path.suffix in _TYPES.keys() - {".html"}:
            return _file(path)
    raise NotFoundError(f"there is no file {name!r:.60}")


def _file(path: Path, policy: str = _CONSOLE_POLICY) -> Response:
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return FileResponse(path, media_type=_TYPES[path.suffix], headers=headers)

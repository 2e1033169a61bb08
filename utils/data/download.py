"""Downloads and verifies files. A file is renamed to its final name only when complete."""

import hashlib
import logging
import shutil
import tarfile
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter, Retry

from utils.system.errors import UserError
from utils.system.progress import create_progress_bar

log = logging.getLogger("iprompt")

RETRY_COUNT = 3
RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
BACKOFF_SECONDS = 1.0
CHUNK_BYTES = 2**16
TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True)
class RemoteFile:
    url: str
    algorithm: str
    checksum: str
    fallback_urls: tuple[str, ...] = ()
    """Other URLs of the same file, which are tried in order."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches_checksum(self, path: Path) -> bool:
        digest = hashlib.new(self.algorithm, usedforsecurity=False)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.checksum


def fetch_file(remote: RemoteFile, root: Path) -> Path:
    """Return the verified file in `root`, and download it first if it is missing."""
    path = root / remote.name
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{remote.name}.lock"):
            if not path.exists():
                _download(remote, path)
                return path
    if not remote.matches_checksum(path):
        raise UserError(
            f"{path} fails its {remote.algorithm} check; delete it, or replace it with {remote.url}"
        )
    return path


def unpack_archive(remote: RemoteFile, root: Path, directory_name: str) -> Path:
    """Return `root / directory_name`, and extract it from the archive first if it is missing."""
    target = root / directory_name
    if target.is_dir():
        return target
    archive = fetch_file(remote, root)
    staging_directory = root / f".{directory_name}.part"
    with FileLock(root / f".{directory_name}.lock"):
        if not target.is_dir():
            log.info("Unpacking %s", archive)
            try:
                with tarfile.open(archive) as tar:
                    tar.extractall(staging_directory, filter="data")
                (staging_directory / directory_name).rename(target)
            except (OSError, tarfile.TarError) as error:
                raise UserError(f"could not unpack {archive} to {target}: {error}") from None
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    return target


def _download(remote: RemoteFile, path: Path) -> None:
    """Try each URL of `remote`. A failure keeps the partial file, so that the download resumes."""
    partial_file = path.with_name(f".{path.name}.part")
    failures = []
    for url in (remote.url, *remote.fallback_urls):
        log.info("Downloading %s", url)
        try:
            # A resumed file may be corrupt because of another URL, so it gets a second attempt.
            for _ in range(2 if _get_file_size(partial_file) else 1):
                _download_with_retries(url, partial_file, path.name)
                if remote.matches_checksum(partial_file):
                    partial_file.replace(path)
                    return
                partial_file.unlink()
            failures.append(f"{url} (it fails its {remote.algorithm} check)")
        except OSError as error:
            failures.append(f"{url} ({error})")
        log.info("Could not download %s", failures[-1])
    raise UserError(
        f"could not download {' or '.join(failures)}; "
        f"run again, or save that file as {path.absolute()} first"
    )


def _download_with_retries(url: str, partial_file: Path, name: str) -> None:
    """Download the rest of `url` into `partial_file`. Reconnect while each attempt adds bytes."""
    retry = Retry(RETRY_COUNT, backoff_factor=BACKOFF_SECONDS, status_forcelist=RETRY_STATUSES)
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        while True:
            previous_size = _get_file_size(partial_file)
            try:
                return _append_missing_bytes(session, url, partial_file, name)
            except requests.RequestException:
                if _get_file_size(partial_file) <= previous_size:
                    raise


def _append_missing_bytes(
    session: requests.Session, url: str, partial_file: Path, name: str
) -> None:
    """Request the bytes of `url` that `partial_file` lacks, and write them to it."""
    offset = _get_file_size(partial_file)
    headers = {"User-Agent": "iprompt", "Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file is complete or too long, which its checksum decides
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise OSError("the server sent an HTML page instead of the file")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        total = offset + int(response.headers.get("Content-Length", 0))
        bar = create_progress_bar(desc=name, total=total, initial=offset, unit="B", unit_scale=True)
        with bar, partial_file.open("ab" if offset else "wb") as file:
            for chunk in response.iter_content(CHUNK_BYTES):
                bar.update(file.write(chunk))


def _get_file_size(partial_file: Path) -> int:
    return partial_file.stat().st_size if partial_file.exists() else 0

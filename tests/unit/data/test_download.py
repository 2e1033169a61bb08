"""Tests for resumable, verified downloads from a loopback server."""

import numpy as np
import pytest
from data_helpers import HTML_PAGE, list_files_except_locks, run_file_server

from utils.data import download, sources
from utils.system.errors import UserError

CONTENT = np.random.default_rng(0).bytes(2_000_000)
FIRST_SOURCE = "/cifar-100-python.tar.gz"
SECOND_SOURCE = "/second/cifar-100-python.tar.gz"
PARTIAL_NAME = ".cifar-100-python.tar.gz.part"


@pytest.fixture
def server(monkeypatch):
    """Yield a server that has `CONTENT` at the first of CIFAR-100's two sources."""
    with run_file_server(monkeypatch) as server:
        server.publish("cifar", CONTENT)
        yield server


def download_file(directory):
    return download.fetch_file(sources.REMOTES["cifar"], directory)


def assert_download_succeeds(directory):
    """Assert that a download writes `CONTENT` to `directory` and leaves no partial file."""
    path = download_file(directory)
    assert path.read_bytes() == CONTENT
    assert list_files_except_locks(directory) == [path.name]


def test_download_retries_while_bytes_are_received(server, tmp_path):
    server.max_response_bytes = 300_000
    assert_download_succeeds(tmp_path)
    assert len(server.range_offsets) > download.RETRY_COUNT + 1
    assert server.range_offsets == sorted(set(server.range_offsets))
    assert SECOND_SOURCE not in server.requested_paths


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_later_call_completes_partial_file(supports_ranges, server, tmp_path):
    server.max_response_bytes = 300_000
    server.supports_ranges = False
    with pytest.raises(UserError, match=f"{FIRST_SOURCE} .* or .*{SECOND_SOURCE} .*404"):
        download_file(tmp_path)
    partial_size = (tmp_path / PARTIAL_NAME).stat().st_size
    server.max_response_bytes = None
    server.supports_ranges = supports_ranges
    assert_download_succeeds(tmp_path)
    assert server.range_offsets == ([partial_size] if supports_ranges else [])


@pytest.mark.parametrize(
    "partial_content", [b"wrong", CONTENT, CONTENT + b"x"], ids=["corrupt", "complete", "too long"]
)
def test_stale_partial_file_does_not_fail_valid_source(partial_content, server, tmp_path):
    (tmp_path / PARTIAL_NAME).write_bytes(partial_content)
    assert_download_succeeds(tmp_path)
    assert SECOND_SOURCE not in server.requested_paths


def test_transient_error_statuses_are_retried(server, tmp_path):
    server.error_statuses = [429, 503]
    assert_download_succeeds(tmp_path)
    assert server.requested_paths == [FIRST_SOURCE] * 3


@pytest.mark.parametrize("files", [{}, {FIRST_SOURCE: CONTENT[::-1]}], ids=["missing", "corrupt"])
def test_failed_source_falls_back_to_next(files, server, tmp_path):
    server.files = files | {SECOND_SOURCE: CONTENT}
    assert_download_succeeds(tmp_path)
    assert server.requested_paths == [FIRST_SOURCE, SECOND_SOURCE]


def test_html_response_preserves_partial_file_and_next_source_resumes_it(server, tmp_path):
    partial_path = tmp_path / PARTIAL_NAME
    partial_path.write_bytes(CONTENT[:500_000])
    server.files = {FIRST_SOURCE: HTML_PAGE}
    with pytest.raises(UserError, match=f"{FIRST_SOURCE} .*HTML page"):
        download_file(tmp_path)
    assert partial_path.read_bytes() == CONTENT[:500_000]

    server.files[SECOND_SOURCE] = CONTENT
    server.requested_paths.clear()
    assert_download_succeeds(tmp_path)
    assert server.requested_paths == [FIRST_SOURCE, SECOND_SOURCE]
    assert server.range_offsets == [500_000]


def test_stalled_response_times_out(server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    server.max_response_bytes = 0
    server.stalls = True
    with pytest.raises(UserError, match="timed out"):
        download_file(tmp_path)

"""`--url` against a stand-in server: keys, waiting, and replies that are errors."""

import asyncio
import json
import threading
from pathlib import Path

import pytest

from benchmarks.services import free_port


def problem(status, detail):
    return json.dumps({"title": "", "status": status, "detail": detail})


@pytest.fixture
def waits(monkeypatch):
    """Record each pause, in place of making it."""
    seconds = []

    async def sleep(delay):
        seconds.append(delay)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    return seconds


@pytest.fixture
def rows(cli):
    Path("rows.txt").write_text("cat\ndog\nfox\n")
    return "--from=rows.txt", "--out-dir=out"


def test_the_key_comes_from_a_flag_or_the_environment(cli, server, rows, monkeypatch):
    server.key = "secret"
    refused = cli("--url", server.url, *rows)
    assert refused.code == 1 and "LATENTD_API_KEY" in refused.err and not server.requests
    assert cli("--url", server.url, "--api-key=secret", *rows).code == 0
    monkeypatch.setenv("LATENTD_API_KEY", "secret")
    assert cli("--url", server.url, *rows).code == 0


def test_it_waits_as_long_as_the_server_asks(cli, server, waits):
    server.replies = [
        (429, problem(429, "the queue is full"), {"Retry-After": "900"}),
        (503, "<html>", {"Retry-After": "7"}),
        (503, "", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
        (200, f"event: error\ndata: {problem(503, 'the server is stopping')}\n\n"),
        (200, ":\n\n"),  # cut off
    ]
    assert cli("--url", server.url, "-p", "cat", "-o", "cat.png").code == 0
    assert [each for each in waits if each] == [900, 7, 0.1, 2, 2]
    assert Path("cat.png").exists()


def test_a_warning_is_printed_with_its_row(cli, server, rows):
    result = {"images": [{"data": "AAAA", "seed": 1}], "warnings": ["eta was ignored"]}
    server.replies = [(200, f"event: result\ndata: {json.dumps(result)}\n\n")] * 2
    done = cli("--url", server.url, *rows, "--parallel=1", "--quiet")
    assert done.code == 0
    assert done.err.splitlines() == [f"latentd: line {n}: warning: eta was ignored" for n in (1, 2)]


def test_it_gives_up_on_a_server_that_stays_unavailable(cli, server, rows):
    server.replies = [(503, problem(503, "no worker can start"), {"Retry-After": "5"})]
    result = cli("--url", server.url, *rows, "--retry-seconds=4", "--parallel=1")
    assert result.code == 1 and "no worker can start" in result.err
    assert len(server.requests) == 1


def test_a_row_that_the_server_refuses_is_named_and_the_rest_go_on(cli, server, rows):
    server.replies = [(422, problem(422, "prompt: \x1b[31mno"))]
    result = cli("--url", server.url, *rows, "--parallel=1")
    assert result.code == 1 and r"line 1: prompt: \x1b[31mno" in result.err
    assert len(list(Path("out").iterdir())) == 2


def test_rows_run_at_the_same_time(cli, server, rows):
    server.before_result = threading.Barrier(3, timeout=30).wait
    assert cli("--url", server.url, *rows, "--retry-seconds=0").code == 0


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, "<html>", {"Content-Type": "text/html"}), "does not answer as a latentd server"),
        ((307, "", {"Location": "/elsewhere"}), "redirects to /elsewhere"),
        ((404, ""), "without a route such as /v1"),
    ],
)
def test_another_kind_of_server_gets_one_line(cli, server, reply, message):
    server.replies = [reply]
    result = cli("--url", server.url, "-p", "cat")
    assert result.code == 1 and message in result.err


def test_a_wrong_address_fails_at_once_without_showing_its_password(cli):
    result = cli("--url", f"http://me:hidden@127.0.0.1:{free_port()}", "-p", "cat")
    assert result.code == 1 and "cannot reach" in result.err and "hidden" not in result.err

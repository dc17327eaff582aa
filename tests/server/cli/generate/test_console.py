"""Progress is a bar on a terminal, and whole lines in a log."""

import sys

from pipelines.tasks import Progress
from server.cli.generate.console import Console


def run_images(console, count):
    console.expect(count)
    for image in range(count):
        console.progress(image, Progress(1, 2))
        console.progress(image, Progress(2, 2))
        console.finish(image)
        console.result(f"{image}.png")


def test_a_log_gets_whole_lines_and_not_one_for_each_image(capsys):
    run_images(Console(), 50)
    out, err = capsys.readouterr()
    first, last = err.removesuffix("\n").split("\n")
    assert "0.5/50 images" in first and "50.0/50 images" in last and "\r" not in err
    assert len(out.splitlines()) == 50


def test_a_terminal_gets_one_line_that_is_redrawn(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_images(Console(), 50)
    err = capsys.readouterr().err
    assert err.count("\n") == 1 and "50.0/50 images" in err.split("\r")[-1]


def test_a_row_that_is_refused_during_loading_does_not_start_the_clock(capsys):
    console = Console()
    console.expect(3)
    console.finish("refused", failed=True)
    assert capsys.readouterr().err == ""
    console.progress("next", Progress(1, 2))
    assert "1.5/3 images" in capsys.readouterr().err

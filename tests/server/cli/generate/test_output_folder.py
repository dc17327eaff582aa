"""`--from` resumes by what a row asks for, and harms no file that is not its own."""

import json
from pathlib import Path

import pytest
from PIL import Image

from server.cli.generate.output_folder import OutputFolder


@pytest.fixture
def run_rows(cli, server):
    """Run some rows. The result has the prompts that were generated, and each line's file."""

    def run(*lines, flags=()):
        server.requests.clear()
        Path("rows.csv").write_text("\n".join(lines))
        result = cli("--from=rows.csv", "--out-dir=out", "--url", server.url, *flags)
        result.generated = sorted(request["prompt"] for request in server.requests)
        listed = (line.split("\t") for line in result.out.splitlines())
        result.files = {int(line): Path(path) for line, path in listed}
        return result

    return run


def prompt_in(path):
    return json.loads(Path(path).read_text())["prompt"]


def test_only_new_and_edited_rows_are_generated_again(run_rows):
    first = run_rows("prompt", "cat", "dog", "cat", "fox")
    assert first.code == 0 and first.generated == ["cat", "cat", "dog", "fox"]
    first.files[3].unlink()
    rows = ["owl", "cat", "red fox", "dog", "cat", "cat"]
    second = run_rows("prompt", *rows)
    assert second.generated == ["cat", "dog", "owl", "red fox"]
    assert [prompt_in(second.files[line]) for line in range(2, 8)] == rows
    assert len(set(second.files.values())) == 6 and first.files[5].exists()
    assert run_rows("Prompt;Seed", *reversed(rows)).generated == []


def test_another_flag_model_or_input_image_is_another_image(run_rows, server):
    rows = ("prompt,image", "cat,in.png")
    Image.new("RGB", (8, 8), "red").save("in.png")
    assert run_rows(*rows).generated and not run_rows(*rows).generated
    assert run_rows(*rows, flags=["--steps=3"]).generated
    Image.new("RGB", (8, 8), "blue").save("in.png")
    assert run_rows(*rows).generated
    server.model = "second"
    assert run_rows(*rows).generated


def test_a_named_file_is_replaced_only_if_it_is_ours_and_unchanged(run_rows):
    run_rows("prompt,output", "cat,a.png", "dog,pets/b", "fox,c.png", "owl,d.png")
    Path("out/c.png").write_text("retouched")
    Path("out/e.png").write_text("mine")
    result = run_rows(
        "prompt,output", "dog,a.png", "dog,pets/b", "fox,c.png", "owl,e.png", "bee,A.png"
    )
    assert result.code == 1 and result.generated == ["dog"]
    assert prompt_in("out/a.png") == prompt_in("out/pets/b.png") == "dog"
    assert (Path("out/c.png").read_text(), Path("out/e.png").read_text()) == ("retouched", "mine")
    assert "Replaced out/a.png" in result.err
    assert all(f"line {line}: output: " in result.err for line in (4, 5, 6))


def test_a_kill_before_the_rename_leaves_the_row_to_do(run_rows, monkeypatch):
    run_rows("prompt,output", "cat,a.png")
    with monkeypatch.context() as patch:  # as if killed once the record was written
        patch.setattr("server.cli.generate.output_folder.write_atomically", lambda *_: None)
        run_rows("prompt,output", "dog,a.png")
    Path("out/.latentd-0123.part").write_text("half")
    assert run_rows("prompt,output", "dog,a.png").generated == ["dog"]
    assert prompt_in("out/a.png") == "dog" and not Path("out/.latentd-0123.part").exists()


def test_text_from_the_file_reaches_neither_another_folder_nor_the_terminal(run_rows, tmp_path):
    Path("out").mkdir()
    Path("out/link").symlink_to(tmp_path)
    result = run_rows(
        "prompt,output,image",
        "../../\x1b[2J cat",
        "cat,../a.png",
        f"cat,{tmp_path}/a.png",
        "cat,link/a.png",
        "cat,\x1b[2J.png",
        "cat,,\x1b[2J.png",
    )
    assert result.code == 1 and list(result.files) == [2]
    assert result.files[2].name.startswith("0001-2j-cat-")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "rows.csv"]
    assert "\x1b" not in result.out + result.err


def test_two_runs_cannot_share_a_folder(run_rows):
    with OutputFolder(Path("out"), None).opened():
        result = run_rows("prompt", "cat")
    assert result.code == 2 and "another `latentd generate`" in result.err

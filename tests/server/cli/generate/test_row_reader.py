"""A spreadsheet's export gives a clean file's requests, or a message that names the cause."""

import json
from pathlib import Path

import pytest
from PIL import Image

CLEAN = 'prompt,cfg_scale,vae_tiling\n"a café, at dusk",6.5,true\na dog,,false\n'
GERMAN = " Prompt ;CFG Scale;VAE-Tiling;;\r\na café, at dusk;6,5;TRUE;;\r\n;;;;\r\na dog;;FALSE;;"
TABS = "prompt\tcfg_scale\tvae_tiling\r\na café, at dusk\t6.5\tTRUE\r\na dog\t\tFALSE\r\n"
JSONL = (
    '{"prompt": "a cafe\\u0301, at dusk", "CFG scale": 6.5, "vae_tiling": true}\n\n'
    '{"prompt": "a dog", "cfg_scale": null, "vae_tiling": "false"}'
)


def from_file(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return "--from", name, "--out-dir", "out"


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", CLEAN, "utf-8"),
        ("A.CSV", GERMAN, "utf-8-sig"),
        ("a.csv", "sep=;\n" + GERMAN, "utf-8"),
        ("a.txt", TABS, "utf-16"),
        ("a.csv", CLEAN.replace("\n", "\r"), "utf-8"),
        ("a.jsonl", JSONL, "utf-8-sig"),
    ],
)
def test_every_export_gives_the_same_requests(cli, dry_run, name, text, encoding):
    usual = {"kind": "txt2img", "format": "png"}
    assert dry_run(*from_file(name, text, encoding), "--cfg-scale=3") == [
        usual | {"prompt": "a café, at dusk", "cfg_scale": 6.5, "vae_tiling": True},
        usual | {"prompt": "a dog", "cfg_scale": 3, "vae_tiling": False},
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Prompt\n"a cat, asleep"\nred; green; blue\n"Open" on a sign, lit\n'),
        ("a.csv", 'prompt\na cat, asleep\n"red; green; blue"\n"""Open"" on a sign, lit"\n'),
        ("a.txt", 'a cat, asleep\n\nred; green; blue \n"Open" on a sign, lit'),
    ],
)
def test_one_column_is_never_split(dry_run, name, text):
    prompts = [request["prompt"] for request in dry_run(*from_file(name, text))]
    assert prompts == ["a cat, asleep", "red; green; blue", '"Open" on a sign, lit']


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,Stepz\ncat,2", "line 1 has the unknown column 'Stepz' (is it steps?)"),
        ("a.csv", "prompt,count,Batch count\ncat,1,2", "two columns for count"),
        ("a.csv", "a cat\na dog", "line 1 must name the columns"),
        ("a.csv", "prompt\n\n", "has no rows"),
        ("a.csv", "prompt\ncafé", "line 2 is not utf-8 text"),
        ("a.json", '[{"prompt": "cat"}]', "must be JSON Lines"),
        ("a.xlsx", "PK", "export the sheet as CSV"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_its_cause(cli, name, text, message):
    result = cli(*from_file(name, text, "cp1252"))
    assert result.code == 2 and message in result.err
    assert not Path("out").exists()


def test_an_encoding_and_columns_to_skip_can_be_named(dry_run):
    flags = from_file("a.csv", "My notes,prompt\nlater,café", "cp1252")
    [request] = dry_run(*flags, "--encoding=cp1252", "--ignore-columns=my_notes")
    assert request["prompt"] == "café"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("cat;1.000", "seed: write 1.000 without a thousands separator"),
        ("cat;1,23457E+11", "rounded by a spreadsheet"),
        ("cat;seven", "seed: must be a valid integer"),
        ("#REF!;1", "the spreadsheet's error"),
        ("cat;1;more", "column 3, which has no name"),
        ('"cat;1', "a quote that is not closed"),
        (";1", "prompt: Field required"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_the_rest_go_on(cli, row, message):
    text = f'prompt;seed\n"two\nlines";1\n{row}\n"last";2\n'
    result = cli("--dry-run", *from_file("a.csv", text))
    [line] = result.err.splitlines()
    assert result.code == 1 and "line 4: " in line and message in line
    assert [json.loads(each)["seed"] for each in result.out.splitlines()] == [1, 2]


def test_rows_may_differ_in_kind_and_name_images_beside_the_file(dry_run):
    Path("sheet").mkdir()
    Image.new("RGB", (8, 8)).save("sheet/in.png")
    text = "prompt,image,scale,hires\ncat,,,FALSE\ncat,in.png,,\n,in.png,2,\n"
    plain, img2img, upscale = dry_run(
        *from_file("sheet/a.csv", text), "--strength=0.5", "--hires-steps=3"
    )
    assert plain == {"kind": "txt2img", "format": "png", "prompt": "cat"}
    assert (img2img["strength"], img2img["hires"]) == (0.5, {"steps": 3})
    assert upscale == {"kind": "upscale", "format": "png", "image": "sheet/in.png", "scale": 2}

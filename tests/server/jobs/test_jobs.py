"""Submitted jobs, on the demo."""

import base64
import json
import re

import pytest
from PIL import Image

from benchmarks.reference import psnr
from tests.support.generation import SAME, opened, photo, saved
from tests.support.running import encoded, reply_images, until

QUICK = {"prompt": "a red circle", "width": 64, "height": 64, "steps": 3, "seed": 5}
LONG = QUICK | {"steps": 250, "sampler": "heun"}
KEY = {"Authorization": "Bearer one"}


def submit(server, headers=None, **fields):
    response = server.http.post("/jobs", json=fields, headers=headers)
    assert response.status_code == 202, response.text
    return response.headers["Location"]


def told(server, job):
    text = server.http.get(f"{job}/events").text
    return [(name, json.loads(data)) for name, data in re.findall(r"event: (.+)\ndata: (.+)", text)]


def test_a_job_gives_what_the_waiting_route_gives(front):
    job = submit(front, **QUICK, count=2)
    file = front.http.get(f"{job}/images/1?wait=1")
    status = front.http.get(job).json()
    assert (status["state"], status["step"], status["progress"]) == ("done", 3, 1)
    assert status["expires"] == pytest.approx(status["finished"] + 3600)
    assert base64.b64decode(status["result"]["images"][1]["data"]) == file.content
    assert (file.headers["X-Seed"], file.headers["Content-Type"]) == ("6", "image/png")
    assert (
        psnr(opened(file.content), reply_images(front.post("/txt2img", **QUICK | {"seed": 6}))[0])
        >= SAME
    )
    assert front.http.get(f"{job}/images/2").status_code == 404
    assert (
        front.http.delete(job).json()["state"] == "done" and front.http.get(job).status_code == 404
    )


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"steps": 2}, (40, 24)),
        ({"kind": "upscale"}, (160, 96)),
        ({"upscaler": "double"}, (80, 48)),
    ],
)
def test_the_fields_tell_the_kind(front, fields, size):
    response = front.http.post("/jobs", data=fields, files={"image": saved(photo(40, 24))})
    assert (
        opened(front.http.get(f"{response.headers['Location']}/images/0?wait=1").content).size
        == size
    )


def test_places_in_the_queue_and_cancelling_before_and_during_a_run(front):
    running, first, second = (submit(front, **LONG, count=count) for count in (8, 2, 1))
    assert [front.http.get(job).json()["position"] for job in (running, first, second)] == [
        None,
        1,
        3,
    ]
    assert front.http.get(f"{first}/images/0").status_code == 409
    assert front.http.delete(first).json()["state"] == "cancelled"
    assert front.http.get(second).json()["position"] == 1
    until(lambda: front.http.get(running).json()["step"])
    for job in (second, running):
        assert front.http.delete(job).json()["state"] == "cancelled"
    assert told(front, running)[-1][0] == "cancelled" and front.workers()[0]["jobs"] == 0


def test_events_have_steps_and_previews_that_look_like_the_image(front):
    events = told(front, submit(front, **QUICK | {"steps": 20, "previews": 6}))
    steps = [data["step"] for name, data in events if name == "progress"]
    assert steps == sorted(steps) and steps[-1] == 20 and events[-1][0] == "result"
    preview = opened(
        base64.b64decode([data for name, data in events if name == "preview"][-1]["data"])
    )
    result = opened(base64.b64decode(events[-1][1]["images"][0]["data"]))
    assert psnr(preview, result.resize(preview.size, Image.Resampling.BOX)) > 17
    assert "preview" in dict(told(front, submit(front, **QUICK)))


def test_a_job_that_fails_says_why_everywhere(front):
    (front.folder / "loras").mkdir(exist_ok=True)
    (front.folder / "loras/broken.safetensors").write_text("<html>")
    job = submit(front, **QUICK, loras=[{"name": "broken"}])
    name, problem = told(front, job)[-1]
    assert (
        name == "error"
        and "web page" in problem["detail"]
        and str(front.folder) not in problem["detail"]
    )
    assert front.http.get(job).json()["error"]["detail"] == problem["detail"]
    assert front.http.get(f"{job}/images/0").json() == problem
    (front.folder / "loras/broken.safetensors").unlink()


def test_jobs_are_their_callers(front):
    keyed, open_ = submit(front, KEY, **QUICK), submit(front, **QUICK)
    assert [
        f"/jobs/{each['id']}" for each in front.http.get("/jobs", headers=KEY).json()["jobs"]
    ] == [keyed]
    assert f"/jobs/{front.http.get('/jobs?limit=1').json()['jobs'][0]['id']}" == open_
    assert front.http.get(keyed).status_code == front.http.delete(keyed).status_code == 404
    assert front.http.get("/jobs", headers={"X-Forwarded-For": "10.0.0.9"}).json() == {"jobs": []}
    assert front.http.get("/jobs?limit=0").json()["errors"][0]["field"] == "limit"


@pytest.mark.parametrize("file_format", ["png", "jpeg", "webp"])
def test_an_images_parameters_generate_it_again(front, file_format):
    fields = QUICK | {"prompt": 'a "red", é\ncircle <lora:hollow:0.5>', "negative_prompt": "a: b"}
    fields |= {"sampler": "dpm++sde", "eta": 0.5, "rng": "cpu", "format": file_format}
    fields |= {"preset": "fast", "steps": 6}
    fields |= {"hires": {"scale": 1.5, "steps": 2, "strength": 0.4, "upscaler": "nearest"}}
    first = front.post("/txt2img", **fields)
    request = front.post("/parameters", image=first.json()["images"][0]["data"]).json()["request"]
    again = front.post("/txt2img", **request, format=file_format)
    assert request["preset"] == "fast"
    assert (
        psnr(*(reply_images(each)[0] for each in (first, again))) > 55
    )  # the LoRA is merged by now
    assert front.post("/parameters", image=encoded(photo())).json() == {"text": "", "request": {}}

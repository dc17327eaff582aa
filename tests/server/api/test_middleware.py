"""Keys, origins and limits. These servers never load a model."""

import base64

import pytest
from fastapi.testclient import TestClient

from server.api.app import create_app
from server.config.settings import load_settings
from server.jobs.service import JobService


def client(**settings):
    return TestClient(create_app(JobService(load_settings(settings))))


def basic(text):
    return {"Authorization": f"Basic {base64.b64encode(text.encode()).decode()}"}


def test_every_route_needs_a_key_but_the_probes_and_the_page():
    http = client(api_keys="one")
    paths = [
        (method.upper(), path)
        for path, item in http.app.openapi()["paths"].items()
        for method in item
    ]
    paths += [
        ("GET", path)
        for path in ("/", "/page/index.html", "/docs", "/sdapi/v1/options", "/page/../jobs")
    ]
    paths += [
        ("OPTIONS", "/v1/images/generations"),
        ("POST", "/sdcpp/v1/img_gen"),
        ("GET", "/healthz/x"),
    ]
    answered = []
    for method, path in paths:
        if http.request(method, path, headers={"Authorization": "Bearer other"}).status_code != 401:
            answered.append(path)
    assert answered == [
        "/healthz",
        "/readyz",
        "/metrics",
        "/",
        "/page/index.html",
        "/v1/images/generations",
    ]
    refusal = http.get("/v1/models")
    assert refusal.json()["error"]["message"]
    assert refusal.headers["WWW-Authenticate"].startswith("Basic")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "bearer one"}, 200),
        (basic("anyone:one"), 200),
        (basic("me:pässword"), 200),
        (basic("you:pässword"), 401),
        (basic(":"), 401),
        ({"Authorization": "Basic !!"}, 401),
        ({"Authorization": "Bearer "}, 401),
    ],
)
def test_bearer_and_basic(headers, status):
    http = client(api_keys="one, me:pässword,")
    assert http.get("/devices", headers=headers).status_code == status


def test_only_listed_origins_may_call():
    http = client(cors_origins="https://app.example", api_keys="one")
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for origin, status in (
        ("https://app.example", 200),
        ("http://testserver", 200),
        ("https://x.example", 403),
    ):
        reply = http.get("/devices", headers={"Origin": origin, "Authorization": "Bearer one"})
        preflight = http.options("/jobs", headers={"Origin": origin} | preflight_headers)
        allowed = {each.headers.get("Access-Control-Allow-Origin") for each in (reply, preflight)}
        assert (reply.status_code, allowed) == (status, {origin if "app" in origin else None})
    assert client().post("/txt2img", headers={"Origin": "null"}, content="{}").status_code == 403


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/img2img", '{"image": "http://localhost/a.png"}', 422),
        ("/sdapi/v1/img2img", '{"init_images": ["https://localhost/a.png"]}', 422),
        ("/txt2img", '{"loras": [' + "[]," * 100_000 + "[]]}", 413),
    ],
    ids=["url", "a1111 url", "many values"],
)
def test_refusals_that_need_no_model(route, body, status):
    assert client().post(route, content=body).status_code == status


@pytest.mark.parametrize(
    ("route", "key"),
    [("/txt2img", "errors"), ("/sdapi/v1/txt2img", "detail"), ("/v1/images/edits", "error")],
)
def test_a_body_that_is_too_large_is_refused_in_each_apis_own_format(route, key):
    response = client(max_body_mb=1).post(route, content=bytes(2**20 + 1))
    assert response.status_code == 413
    assert "must be at most 1 MB" in str(response.json()[key])


def test_a_request_id_is_echoed_only_if_it_is_plain():
    ids = [
        client().get("/healthz", headers={"X-Request-Id": given}).headers["X-Request-Id"]
        for given in ("a-1", "a b")
    ]
    assert ids[0] == "a-1" and ids[1].isalnum()

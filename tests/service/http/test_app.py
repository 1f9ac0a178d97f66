"""The application in this process, where a test can add an observer or a dependency to it."""

import asyncio

import httpx
import pytest
from fastapi import APIRouter, Depends

from pictures import ATTACKED, CAT, DATA
from steadygaze.errors import ForbiddenError
from steadygaze.http import app
from steadygaze.http.routes import images
from steadygaze.inference.registry import Registry
from steadygaze.memory.keeper import Keeper
from steadygaze.metrics import Metrics
from steadygaze.settings import Settings


def post(path, **request):
    settings, metrics = Settings(bundles=[str(DATA / "format-1")], device="cpu", api_keys="one,two"), Metrics()
    transport = httpx.ASGITransport(app.create_app(Registry(settings, metrics), settings, metrics, Keeper(settings)))

    async def send():
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await client.post(path, headers={"x-api-key": "two", "x-request-id": "mine"}, **request)

    return asyncio.run(send())


def test_an_observer_learns_each_images_key_request_and_place(monkeypatch):
    seen = []
    monkeypatch.setattr(app, "service_observers", lambda _: [seen.append])
    post("/v1/classify/batch", files=[("files", file) for file in (CAT, b"text", ATTACKED)])
    assert {(*one.upload.caller, one.upload.place, one.whole.leading.picture.size) for one in seen} == {
        ("key-2", "mine", 0, (451, 300)),
        ("key-2", "mine", 2, (32, 32)),
    }


def test_an_observer_that_fails_does_not_fail_the_request(monkeypatch, caplog):
    seen = []
    monkeypatch.setattr(app, "service_observers", lambda _: [lambda _: 1 / 0, seen.append])
    assert post("/v1/classify", content=CAT).status_code == 200
    assert (len(seen), "ZeroDivisionError" in caplog.text) == (1, True)


@pytest.mark.parametrize("path", ["/v1/classify", "/v1/heatmap"])
def test_a_dependency_that_denies_a_request_is_obeyed(path, monkeypatch):
    def deny():
        raise ForbiddenError("denied")

    monkeypatch.setattr(images, "APIRouter", lambda **options: APIRouter(dependencies=[Depends(deny)], **options))
    assert post(path, content=CAT).status_code == 403

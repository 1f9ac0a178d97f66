"""Behind a path prefix, and called from a page on another origin."""

import re

import pytest

from pictures import CAT, DATA
from serving import KEY, serving

FETCH = """
const [url, key, done] = arguments;
fetch(url, {method: "POST", body: "words", headers: {"X-API-Key": key}}).then(
  (reply) => done([reply.status, reply.headers.has("x-request-id")]), () => done("blocked"));
"""


@pytest.fixture(scope="module")
def proxied(server):
    options = ["--path-prefix", "/models/gaze/", "--cors-origins", f"https://a.example,{server.url}/"]
    with serving(DATA / "format-1", *options, STEADYGAZE_API_KEYS=KEY) as running:
        yield running


@pytest.mark.parametrize("prefix", ["", "/models/gaze"])
def test_every_path_works_with_the_prefix_and_without(proxied, prefix):
    assert proxied.http.post(f"{prefix}/v1/classify", content=CAT).status_code == 401
    assert proxied.http.post(f"{prefix}/v1/classify", content=CAT, headers={"x-api-key": KEY}).status_code == 200
    assert all(
        proxied.http.get(prefix + path).is_success for path in ("/", "/page/page.js", "/readyz", "/v2/health/live")
    )


def test_the_page_and_the_description_stay_under_the_prefix(proxied):
    assert proxied.http.get("/models/gaze").headers["location"] == "/models/gaze/"
    docs = proxied.http.get("/models/gaze/docs")
    script = proxied.http.get(docs.url.join(re.findall(r'src="(.*)"', docs.text)[-1]))
    description = docs.url.join(re.search(r'url: "(.*?)"', script.text)[1])
    assert description.path == "/models/gaze/openapi.json"
    assert proxied.http.get(description).json()["servers"] == [{"url": "/models/gaze"}]


def test_a_browser_lets_only_the_named_origins_read_replies(proxied, server, browser):
    def call(origin, service, key):
        browser.get(f"{origin.url}/healthz")
        return browser.execute_async_script(FETCH, f"{service.url}/v1/classify", key)

    assert call(server, proxied, KEY) == [415, True]
    assert call(server, proxied, "wrong") == [401, True]
    assert call(proxied, server, KEY) == "blocked"
    assert (
        "access-control-allow-origin"
        not in proxied.http.get("/readyz", headers={"origin": "https://b.example"}).headers
    )

import os
import shutil
import socket
import sys

import pytest
from hypothesis import settings
from selenium import webdriver

from pictures import ATTACKED, CAT, DATA
from serving import KEY, program, serving
from steadygaze.bundles.bundle import Bundle

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Some machines mean "no limit" by a timeout of years, which overflows `poll` in the hub's client if a connection waits.
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(scope="session")
def shipped():
    return Bundle.open("cifar10")


@pytest.fixture(scope="session")
def defence(shipped):
    """The shipped networks, whole and in fp32."""
    from steadygaze_training.defence.loading import load_defence

    return load_defence(shipped, "cuda")


@pytest.fixture(scope="session")
def server():
    """The shipped model and the stored toy, under default settings."""
    with serving("cifar10", DATA / "format-1") as running:
        # A retry keeps its first answer, so these two are never frozen, whichever tests send near copies before them.
        running.batch([CAT, ATTACKED]).raise_for_status()
        yield running


@pytest.fixture(scope="session")
def guarded():
    """The shipped model behind a key, with low limits, withholding flagged labels."""
    with serving("--on-flag", "withhold", "--max-files", 3, "--max-body-mib", 1, STEADYGAZE_API_KEYS=KEY) as running:
        yield running


@pytest.fixture(scope="session")
def terse():
    with serving("--reveal", "label", "--metrics-port", 0) as running:
        yield running


@pytest.fixture(scope="session")
def stripes_folder(tmp_path_factory):
    """Images that the stored toy has not seen."""
    from tiny import write_classes

    return write_classes(tmp_path_factory.mktemp("stripes"), 24, seed=77)


@pytest.fixture
def toy(tmp_path):
    """A copy of the stored toy bundle, to change."""
    return shutil.copytree(DATA / "format-1", tmp_path / "toy")


@pytest.fixture
def untouchable_gpu(monkeypatch):
    """A GPU seems to be there, and using it fails the test."""

    def no_cuda(*_):
        pytest.fail("CUDA was used")

    # PyTorch's own optimisers ask too, and would then call the driver.
    monkeypatch.setattr("torch.cuda.is_available", lambda: "steadygaze" in sys._getframe(1).f_globals["__name__"])
    monkeypatch.setattr("torch.cuda.set_device", no_cuda)
    monkeypatch.setattr("steadygaze.runtime.runners._prepare_cuda", no_cuda)


@pytest.fixture(scope="session")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in (
        "headless",
        "no-sandbox",
        "disable-background-networking",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    """Debian's Chromium, on an empty page of a laptop's size, in light mode, with an empty log."""
    chromium.get("about:blank")
    chromium.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "light"}]}
    )
    screen = {"width": 1200, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    chromium.get_log("browser")
    return chromium


class Geckodriver(webdriver.FirefoxService):
    def send_remote_shutdown_command(self):
        """It has no such route, and Selenium leaves the refusal unclosed, which warns. A signal stops it instead."""


@pytest.fixture(scope="session")
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr")
    options.add_argument("--headless")
    # Everything but loopback goes to a proxy on a port that this fixture holds and never listens on.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        options.proxy = webdriver.Proxy({"proxyType": "manual", "httpProxy": address, "sslProxy": address})
        with webdriver.Firefox(options, Geckodriver(program("geckodriver"))) as driver:
            driver.set_window_size(1200, 900)
            yield driver


@pytest.fixture(params=["browser", "firefox"], ids=["chromium", "firefox"])
def either_browser(request):
    return request.getfixturevalue(request.param)

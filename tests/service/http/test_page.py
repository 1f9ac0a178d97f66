import json
import os
import re
import signal
import subprocess
from base64 import b64decode, b64encode
from io import BytesIO

import httpx
import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from browsing import find, on_screen, outcome, picture_of, texts, visit
from pictures import ATTACKED, CAT, DATA, cat, distance, saved
from serving import KEY, eventually, program, serving

HOSTILE = "<img src=x onerror=alert(1)>'$(id);,\"  é\u00a0.jpg"
HAND_OVER = """
const [kind, name, content] = arguments, transfer = new DataTransfer();
transfer.items.add(new File([Uint8Array.from(atob(content), (letter) => letter.charCodeAt())], name));
const event = new Event(kind, { bubbles: true, cancelable: true });
document.body.dispatchEvent(Object.assign(event, { clipboardData: transfer, dataTransfer: transfer }));
"""


def hand_over(browser, kind, name, content):
    browser.execute_script(HAND_OVER, kind, name, b64encode(content).decode())


def pick(browser, folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    find(browser, "#files").send_keys("\n".join(str(folder / name) for name in files))


def clipboard(browser):
    field = browser.execute_script("return document.body.appendChild(document.createElement('textarea'))")
    field.click()
    ActionChains(browser).key_down(Keys.CONTROL).send_keys("v").key_up(Keys.CONTROL).perform()
    return eventually(lambda: field.get_property("value"), 10)


def test_a_flag_is_in_plain_words_with_the_measures_behind_a_disclosure(either_browser, server):
    visit(browser := either_browser, server)
    find(browser, "#attacked").click()
    assert outcome(browser) == "flagged"
    answer, words = server.classify(ATTACKED).json(), find(browser, "article").text
    assert texts(browser, ".top .class") == [one["label"] for one in answer["top"]]
    bar = find(browser, ".fill").size["width"] / find(browser, ".track").size["width"]
    assert bar == pytest.approx(answer["confidence"], abs=0.02)
    assert all(part in words for part in ("tampered with", "probably right", "Have a person", "cifar10, at 1% false"))
    assert not any(word in words for word in ("ttention", "entinel", "p = ", "As sent"))
    find(browser, "summary").click()
    assert texts(browser, "figcaption")[0].startswith(f"As sent: {answer['views']['raw']['label']}")
    odds = re.search(r"About 1 in ([\d,]+) clean pictures", find(browser, ".measures").text)
    assert int(odds[1].replace(",", "")) == pytest.approx(1 / answer["flag"]["p_value"], abs=1)
    find(browser, ".picture .stack").click()
    assert find(browser, "#large .map").size["height"] > 1.5 * find(browser, ".picture .map").size["height"]
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(url.startswith(server.url) for url in loaded)


def test_it_works_by_keyboard_and_the_slider_uncovers_the_picture(browser, server):
    def tab_to(selector):
        for _ in range(12):
            ActionChains(browser).send_keys(Keys.TAB).perform()
            if browser.execute_script("return document.activeElement.matches(arguments[0])", selector):
                return browser.switch_to.active_element
        pytest.fail(f"the keyboard does not reach {selector}")

    visit(browser, server)
    tab_to("#clean").send_keys(Keys.ENTER)
    assert outcome(browser) == "passed"
    covered = picture_of(find(browser, ".picture .stack"))
    tab_to(".opacity").send_keys(Keys.HOME)
    bare = picture_of(find(browser, ".picture .stack"))
    assert distance(bare, cat(bare.size)) < 10 < 20 < distance(covered, cat(bare.size))
    assert not browser.get_log("browser")


def test_twenty_pictures_get_an_overview_with_the_flagged_first(either_browser, server, tmp_path):
    visit(browser := either_browser, server)
    files = {f"{number}.jpg": CAT for number in range(16)} | {"blank.png": saved(Image.new("RGB", (9, 9)))}
    pick(browser, tmp_path, files | {"notes.png": b"text", "a.png": ATTACKED, "b.png": ATTACKED})
    assert outcome(browser) == "flagged"
    assert texts(browser, "#counts button") == ["All 20", "Flagged 2", "Unsure 1", "Not flagged 16", "Failed 1"]
    assert texts(browser, ".tile .name") == ["a.png", "b.png", "blank.png", *list(files)[:16], "notes.png"]
    assert on_screen(browser, "#overview")
    assert on_screen(browser, ".headline")
    colours = [
        find(browser, f".tile[data-outcome={one}]").value_of_css_property("background-color")
        for one in ("flagged", "failed")
    ]
    assert colours[0] != colours[1]
    find(browser, "#counts [data-outcome=failed]").click()
    assert (texts(browser, ".tile .name"), "not an image" in find(browser, "[role=alert]").text) == (
        ["notes.png"],
        True,
    )
    find(browser, "#counts [data-outcome=passed]").click()
    ActionChains(browser).double_click(find(browser, ".remove")).perform()
    assert texts(browser, "#counts button")[0] == "All 19"


@pytest.mark.parametrize(("kind", "name"), [("drop", HOSTILE), ("paste", "-")], ids=["odd", "dash"])
def test_what_copy_puts_on_the_clipboard_runs(either_browser, guarded, tmp_path, kind, name):
    visit(browser := either_browser, guarded)
    find(browser, "#key").send_keys(KEY)
    hand_over(browser, kind, name, CAT)
    assert (outcome(browser), texts(browser, "h2")) == ("passed", [name])
    find(browser, ".copy").click()
    assert all(part in find(browser, ".hint").text for part in ("Copied.", "STEADYGAZE_API_KEY set"))
    (tmp_path / name).write_bytes(CAT)
    line, environment = clipboard(browser), {"PATH": os.defpath, "STEADYGAZE_API_KEY": KEY}
    assert program("curl")
    assert KEY not in line
    result = subprocess.run(["sh", "-c", line], cwd=tmp_path, env=environment, input=b"", capture_output=True)
    assert json.loads(result.stdout)["label"] == "cat"


def test_class_names_stay_text_and_new_settings_leave_finished_cards_alone(browser, toy):
    manifest = toy / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"upright"', b'"<b onclick=alert(1)>upright</b>"'))
    with serving("cifar10", toy) as server:
        visit(browser, server)
        find(browser, "#attacked").click()
        outcome(browser)
        Select(find(browser, "#model")).select_by_value("toy")
        Select(find(browser, "#rate")).select_by_value("0.1")
        assert (outcome(browser), texts(browser, ".asked")) == ("flagged", ["cifar10, at 1% false alarms"])
        find(browser, ".again").click()
        outcome(browser)
        assert texts(browser, ".asked") == ["toy, at 10% false alarms"]
        assert "<b onclick=alert(1)>upright</b>" in texts(browser, ".top .class")
        assert (texts(browser, "b"), len(texts(browser, ".tile"))) == ([], 2)
        assert "made for the cifar10 model" in find(browser, ".note").text
        assert "model=toy&false_alarm_rate=0.1" in find(browser, "code").text


def test_a_hung_service_and_an_outage_are_named_and_the_message_ends_with_it(browser):
    with serving(DATA / "format-1") as server:
        visit(browser, server)
        server.process.send_signal(signal.SIGSTOP)
        try:
            hand_over(browser, "drop", "cat.jpg", CAT)
            eventually(lambda: "slow to answer" in find(browser, ".content").text)
        finally:
            server.process.send_signal(signal.SIGCONT)
        outcome(browser)
    find(browser, "#clean").click()
    eventually(lambda: "did not answer" in find(browser, "#status").text)
    with serving(DATA / "format-1", port=httpx.URL(server.url).port):
        eventually(lambda: "Every picture gets" in find(browser, "#status").text)


def test_a_file_that_has_gone_is_not_blamed_on_the_service(either_browser, guarded, tmp_path):
    visit(browser := either_browser, guarded)
    pick(browser, tmp_path, {"cat.jpg": CAT})
    assert (outcome(browser), "needs a key" in find(browser, ".content").text) == ("failed", True)
    (tmp_path / "cat.jpg").unlink()
    find(browser, ".again").click()
    eventually(lambda: "a folder, or a file that was moved" in find(browser, ".content").text)


def test_the_first_click_after_the_key_counts_and_a_withheld_label_is_explained(either_browser, guarded):
    visit(browser := either_browser, guarded)
    before = find(browser, "#attacked").rect
    find(browser, "#key").send_keys(KEY)
    ActionChains(browser).click_and_hold(find(browser, "#attacked")).pause(0.6).release().perform()
    assert (outcome(browser), find(browser, "#attacked").rect) == ("flagged", before)
    assert "withholds the label" in find(browser, ".advice").text


def test_a_label_alone_does_not_look_as_if_it_had_passed(browser, terse):
    visit(browser, terse)
    hand_over(browser, "drop", "attacked.png", ATTACKED)
    assert (outcome(browser), texts(browser, ".label")) == ("unchecked", ["cat"])
    assert "does not say whether" in find(browser, ".advice").text


def test_on_a_phone_the_answer_is_on_screen_and_dark_mode_is_followed(browser, server):
    phone = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    )
    visit(browser, server)
    hand_over(browser, "drop", "a" * 200 + ".png", saved(cat((40, 900))))
    outcome(browser)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 320
    assert (on_screen(browser, ".advice"), len(texts(browser, ".parts li"))) == (True, 11)
    assert np.median(picture_of(find(browser, ".verdict"))) < 60


def test_the_api_page_needs_no_network(either_browser, server):
    either_browser.get(f"{server.url}/docs")
    eventually(lambda: "/v1/classify" in "".join(texts(either_browser, ".opblock-summary-path")).replace("\u200b", ""))


def test_the_policy_stops_inline_script_and_other_hosts(browser, server):
    visit(browser, server)
    script = "try { document.body.innerHTML = '<b>x</b>'; return 'written' } catch (error) { return error.name }"
    assert browser.execute_script(script) == "TypeError"
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert not any(word in policy for word in ("unsafe", "http", "*"))


def test_the_pages_examples_are_the_readmes(server):
    assert [server.http.get(f"/page/{name}").content for name in ("cat.jpg", "cat-attacked.png")] == [CAT, ATTACKED]


def test_the_layers_blend_into_the_overlay(server):
    def opened(url):
        return Image.open(BytesIO(b64decode(url.partition(",")[2])))

    layers, overlay = (
        server.classify(CAT, heatmap="layers").json()["heatmap"]["layers"],
        server.classify(CAT).json()["heatmap"],
    )
    expected = opened(overlay["image"])
    assert "layers" not in overlay
    assert (
        distance(Image.blend(opened(layers["picture"]), opened(layers["answer"]), 0.5).resize(expected.size), expected)
        < 4
    )

import json
import subprocess
from base64 import b64decode, b64encode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from pictures import ATTACKED, CAT, DATA, ROOT, cat, distance, saved
from serving import KEY, eventually, program, serving

HOSTILE = "<img src=x onerror=alert(1)>'$(id);,\" é.jpg"
HAND_OVER = """
const [kind, name, content] = arguments, transfer = new DataTransfer();
transfer.items.add(new File([Uint8Array.from(atob(content), (letter) => letter.charCodeAt())], name));
const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
document.body.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
"""


def find(parent, selector):
    return parent.find_element("css selector", selector)


def texts(parent, selector):
    return [element.text for element in parent.find_elements("css selector", selector)]


def visit(browser, server):
    browser.get(server.url)
    eventually(lambda: find(browser, "#about").text or find(browser, "#settings-error").text)


def cards(browser, count=1):
    eventually(lambda: len(texts(browser, "article:not([data-state=busy])")) == count)
    return browser.find_elements("css selector", "article")


def hand_over(browser, kind, name, content):
    browser.execute_script(HAND_OVER, kind, name, b64encode(content).decode())


def picture_of(element):
    return Image.open(BytesIO(element.screenshot_as_png)).convert("RGB")


def test_the_attacked_example_shows_the_apis_answer_and_the_flag_in_words(browser, server):
    visit(browser, server)
    find(browser, "[data-example='cat-attacked.png']").click()
    (card,), answer = cards(browser), server.classify(ATTACKED).json()
    assert texts(card, ".top .class") == [one["label"] for one in answer["top"]]
    assert texts(card, ".views .class") == [answer["views"][view]["label"] for view in ("raw", "purified")]
    bar = find(card, ".fill").size["width"] / find(card, ".track").size["width"]
    assert bar == pytest.approx(answer["confidence"], abs=0.02)
    words = find(card, ".flag").text
    assert all(part in words for part in ("Flagged by ", "Hardly any clean images", "does not prove an attack"))
    assert not browser.get_log("browser")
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
    tab_to("[data-example]").send_keys(Keys.ENTER)
    (card,) = cards(browser)
    assert "Not flagged" in find(card, ".flag").text
    covered = picture_of(find(card, ".stack"))
    tab_to(".opacity").send_keys(Keys.HOME)
    bare = picture_of(find(card, ".stack"))
    assert distance(bare, cat(bare.size)) < 10 < 20 < distance(covered, cat(bare.size))


def test_picked_files_keep_their_order_and_a_bad_one_fails_in_its_own_card(browser, server, tmp_path):
    (tmp_path / "notes.txt").write_text("not a picture")
    visit(browser, server)
    files = [ROOT / "examples" / "cat.jpg", tmp_path / "notes.txt", DATA / "rotated.heic"]
    find(browser, "#files").send_keys("\n".join(map(str, files)))
    first, bad, heic = cards(browser, 3)
    assert texts(browser, ".name") == [file.name for file in files]
    assert "not an image" in find(bad, "[role=alert]").text
    assert find(first, ".label").text == "cat"
    assert find(heic, ".photo").get_property("naturalWidth")
    find(bad, ".remove").click()
    assert len(cards(browser, 2)) == 2


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_a_file_name_stays_text_on_the_page_and_in_the_curl_line(browser, server, tmp_path, kind):
    visit(browser, server)
    hand_over(browser, kind, HOSTILE, CAT)
    (card,) = cards(browser)
    assert find(card, ".name").text == HOSTILE
    (tmp_path / HOSTILE).write_bytes(CAT)
    line = find(card, "code").text.replace("curl", f"{program('curl')} --noproxy '*'", 1)
    result = subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(result.stdout) == server.classify(CAT).json()


def test_class_names_stay_text_and_the_picker_changes_the_model(browser, toy):
    manifest = toy / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"upright"', b'"<b onclick=alert(1)>upright</b>"'))
    with serving("cifar10", toy) as server:
        visit(browser, server)
        find(browser, "[data-example='cat-attacked.png']").click()
        cards(browser)
        Select(find(browser, "#model")).select_by_value("toy")
        (card,) = cards(browser)
        assert "<b onclick=alert(1)>upright</b>" in texts(card, ".top .class")
        assert not texts(browser, "b")
        assert "made for the cifar10 model" in find(card, ".note").text
        assert "model=toy" in find(card, "code").text
    find(browser, "[data-example]").click()
    assert "did not answer" in eventually(lambda: find(browser, "#drop-error").text)


def test_the_key_is_asked_for_and_a_withheld_label_is_explained(browser, guarded):
    visit(browser, guarded)
    hand_over(browser, "drop", "attacked.png", ATTACKED)
    assert "needs an API key" in find(cards(browser)[0], ".error").text
    find(browser, "#key").send_keys(KEY, Keys.ENTER)
    assert eventually(lambda: texts(browser, ".label")) == ["The label is withheld"]
    assert "Flagged" in find(browser, ".flag").text
    assert KEY not in find(browser, "code").text
    assert "Bearer $STEADYGAZE_API_KEY" in find(browser, "code").text


def test_a_service_that_gives_labels_only_shows_just_that(browser, terse):
    visit(browser, terse)
    hand_over(browser, "drop", "cat.jpg", CAT)
    assert find(cards(browser)[0], ".body").text == "cat"


def test_it_fits_a_phone_and_follows_dark_mode(browser, server):
    phone = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    )
    visit(browser, server)
    hand_over(browser, "drop", "a" * 200 + ".png", saved(cat((40, 900))))
    (card,) = cards(browser)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 320
    assert np.median(picture_of(find(card, ".verdict"))) < 60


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

import numpy as np
from PIL import Image
from selenium.webdriver import ActionChains

from browsing import find, texts
from pictures import ATTACKED, ROOT, saved
from serving import OPERATOR, OPERATORS_KEY, eventually, reviewing


def test_an_operator_sees_a_search_together_and_judges_with_one_key_each(either_browser, tmp_path):
    def verdicts():
        entries = server.http.get("/v1/review", headers=OPERATOR).json()["entries"]
        return [entry["verdict"] for entry in entries]

    def press(key, expected):
        eventually(lambda: browser.execute_script("return !document.querySelector('article').inert"))
        ActionChains(browser).send_keys(key).perform()
        eventually(lambda: verdicts() == expected)

    pixels = np.asarray(Image.open(ROOT / "examples" / "cat-attacked.png"))
    with reviewing(tmp_path) as server:
        server.batch([ATTACKED, saved(pixels ^ np.eye(32, dtype=np.uint8)[..., None]), ATTACKED + b"again"])
        eventually(lambda: len(verdicts()) == 3)
        (browser := either_browser).get(f"{server.url}/review")
        eventually(lambda: "needs a key" in find(browser, "#status").text)
        find(browser, "#key").send_keys(OPERATORS_KEY)
        eventually(lambda: len(texts(browser, "figcaption")) == 5)
        assert (texts(browser, ".search p"), texts(browser, ".tile .class")) == (["3 near copies"], ["cat"] * 3)
        eventually(lambda: browser.switch_to.active_element.tag_name == "body")
        press("h", ["harmless", "unreviewed", "unreviewed"])
        eventually(lambda: texts(browser, ".badge")[0] == "harmless")
        press("d", ["harmless", "unreviewed"])
        eventually(lambda: len(texts(browser, ".tile")) == 2)
        press("a", ["harmless", "attack"])
        eventually(lambda: "No flagged upload matches" in find(browser, "#status").text)

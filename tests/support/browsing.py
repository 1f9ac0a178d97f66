"""Steps in a real browser."""

from io import BytesIO

from PIL import Image

from serving import eventually

TEXTS = """
const visible = [...document.querySelectorAll(arguments[0])].filter((one) => one.checkVisibility());
return visible.map((one) => one.innerText);
"""


def find(parent, selector):
    return parent.find_element("css selector", selector)


def texts(browser, selector):
    """Of the visible matches, all read at one moment."""
    return browser.execute_script(TEXTS, selector)


def visit(browser, server):
    browser.get(server.url)
    eventually(lambda: find(browser, "#status").text)


def outcome(browser):
    """That of the open card, once every card has one."""
    script = """
    const open = document.querySelector("article");
    return open && !document.querySelector(".tile[data-outcome=busy]") && open.dataset.outcome;
    """
    return eventually(lambda: browser.execute_script(script))


def picture_of(element):
    return Image.open(BytesIO(element.screenshot_as_png)).convert("RGB")


def on_screen(browser, selector):
    box = browser.execute_script("return arguments[0].getBoundingClientRect()", find(browser, selector))
    return box["top"] >= 0 and box["bottom"] <= browser.execute_script("return innerHeight")

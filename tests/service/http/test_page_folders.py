"""Drops from the disk, which only Chromium's DevTools protocol can make."""

from selenium.webdriver.support.select import Select

from browsing import find, outcome, texts, visit
from pictures import ATTACKED, CAT, DATA
from serving import eventually


def drop(browser, *paths):
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.execute_cdp_cmd("Input.dispatchDragEvent", {"type": step, "x": 300, "y": 300, "data": data})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_a_dropped_folder_gives_its_pictures_at_any_depth_and_nothing_else(browser, server, tmp_path):
    pictures = {"10.jpg": CAT, "9.JPG": CAT, "b/c/attack.png": ATTACKED, "bare": CAT}
    pictures["phone.heic"] = (DATA / "rotated.heic").read_bytes()
    write(tmp_path / "album", pictures | {"notes.txt": b"text", "._9.JPG": b"fork", ".cache/small.jpg": CAT})
    write(tmp_path, {"loose.txt": b"text"})
    visit(browser, server)
    drop(browser, tmp_path / "album", tmp_path / "loose.txt")
    assert outcome(browser) == "flagged"
    names = texts(browser, ".tile .name")
    assert sorted(names) == ["10.jpg", "9.JPG", "attack.png", "bare", "loose.txt", "phone.heic"]
    assert names.index("9.JPG") < names.index("10.jpg")
    assert texts(browser, ".tile[data-outcome=failed] .name") == ["loose.txt"]


def test_a_folder_without_pictures_is_named(browser, server, tmp_path):
    write(tmp_path, {"letters/notes.txt": b"text"})
    visit(browser, server)
    drop(browser, tmp_path / "letters")
    eventually(lambda: find(browser, "#status").text == "No pictures were found in letters.", 10)
    assert not texts(browser, "article")


def test_a_huge_folder_is_cut_short_and_the_page_says_so(browser, server, tmp_path):
    write(tmp_path, {f"{number}.png": ATTACKED for number in range(230)})
    visit(browser, server)
    Select(find(browser, "#model")).select_by_value("format-1")
    drop(browser, tmp_path)
    outcome(browser)
    assert texts(browser, ".tile .name") == [f"{number}.png" for number in range(200)]
    assert "Only the first 200 pictures" in find(browser, "#status").text

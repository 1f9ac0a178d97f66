import csv
import json
import os
import subprocess
from io import StringIO
from operator import itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import ATTACKED, CAT, DATA, ROOT, crops, saved
from serving import COMMAND, KEY, one_line, program, steadygaze
from steadygaze.cli.output import COLUMNS, csv_line
from steadygaze.schemas import Failure, Problem

EXAMPLES = ROOT / "examples"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in" / "deeper").mkdir(parents=True)
    contents = {"a.JPG": CAT, "b.png": b"words", "deeper/a.png": ATTACKED, "notes.txt": b"passed over"}
    for name, content in contents.items():
        (tmp_path / "in" / name).write_bytes(content)
    return tmp_path / "in"


@pytest.mark.parametrize("remote", [False, True], ids=["in process", "over HTTP"])
def test_json_lines_are_the_apis_answers_and_a_bad_file_is_named_and_passed(server, folder, remote):
    result = steadygaze("classify", folder, folder / "gone.jpg", "--json", *["--url", server.url] * remote)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line.pop("path") for line in lines] == [
        str(folder / name) for name in ("a.JPG", "b.png", "deeper/a.png", "gone.jpg")
    ]
    expected = server.batch([CAT, b"words", ATTACKED]).json()["results"]
    # The score's last digits depend on which images share a batch.
    for answer in expected[::2]:
        answer["flag"]["p_value"] = pytest.approx(answer["flag"]["p_value"], rel=1e-4)
    assert lines[:3] == [{name: one[name] for name in one if remote or name != "probing"} for one in expected]
    assert "b.png: the file is not an image" in result.stderr
    assert "gone.jpg: the file cannot be read" in result.stderr
    assert result.returncode == 1


def test_the_table_shows_the_flag_and_overlays_overwrite_nothing(folder):
    (folder / "b.png").unlink()
    (folder / os.fsdecode(b"\x1b[2J\xff.jpg")).write_bytes(CAT)
    result = steadygaze("classify", folder, "--overlays", folder / "out")
    heading, odd, clean, attacked = result.stdout.splitlines()
    assert (result.returncode, itemgetter(0, 2, 3, 5)(clean.split()), attacked.split()[:4:3]) == (
        0,
        ("cat", "yes", "-", str(folder / "a.JPG")),
        ["cat", "shift"],
    )
    assert clean.index(str(folder)) == heading.index("FILE")
    assert odd.endswith(r"\x1b[2J\udcff.jpg")
    with (
        Image.open(folder / "out" / "a-heatmap.jpg") as first,
        Image.open(folder / "out" / "a-heatmap-2.jpg") as second,
    ):
        assert (first.size, second.size) == ((256, 170), (64, 64))


def test_an_empty_folder_a_pipe_or_a_long_name_stops_nothing(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (long := tmp_path / f"{'é' * 124}.jpg").write_bytes(CAT)
    result = steadygaze("classify", tmp_path / "empty", tmp_path / "pipe", long, "--overlays", tmp_path / "out")
    assert (result.returncode, result.stdout.splitlines()[-1][:3]) == (1, "cat")
    assert "empty holds no" in result.stderr
    assert "pipe: it is a folder, a pipe" in result.stderr
    assert len(list((tmp_path / "out").iterdir())) == 1


def test_fail_on_flag_sets_the_exit_status(guarded, terse):
    def status(name, url):
        return steadygaze("classify", EXAMPLES / name, "--fail-on-flag", "--url", url, STEADYGAZE_API_KEY=KEY)

    assert [status(name, guarded.url).returncode for name in ("cat.jpg", "cat-attacked.png")] == [0, 3]
    assert "no flags to check" in one_line(status("cat-attacked.png", terse.url))


def test_csv_keeps_class_and_file_names_from_becoming_formulas(stripes_folder, monkeypatch):
    monkeypatch.chdir(stripes_folder)
    result = steadygaze(
        "classify", "=1+1 & {x}", "café au lait", "--model", DATA / "format-1", "--csv", PYTHONIOENCODING="ascii"
    )
    rows = list(csv.DictReader(StringIO(result.stdout)))
    assert {"'=1+1 & {x}", "café au lait"} <= {row["label"] for row in rows}
    assert rows[0]["path"].startswith("'=1+1")
    assert all(0 < float(row["p_value"]) <= 1 for row in rows)


@given(name=st.text("=+-@\t\r\n ;,\"'a", min_size=1), delimiter=st.sampled_from(",;"))
def test_no_name_makes_a_cell_that_a_spreadsheet_would_run(name, delimiter):
    line = csv_line(name, Failure(error=Problem.of(415, name)))
    assert len(next(csv.reader([line]))) == len(COLUMNS)
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in next(csv.reader([line], delimiter=delimiter)))


def test_a_reader_that_leaves_early_causes_no_complaint(tmp_path):
    for index, image in enumerate(crops(60)):
        (tmp_path / f"{index}.png").write_bytes(saved(image))
    line = subprocess.list2cmdline([*COMMAND, "classify", str(tmp_path), "--json", "--device", "cpu"])
    result = subprocess.run(f"{line} | head -n 1", shell=True, capture_output=True, text=True)
    assert (json.loads(result.stdout)["model"], result.stderr) == ("cifar10", "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model", "nowhere"], "not a bundle"),
        (["--url", ""], "looks like http://"),
        (["--model", "\x1b[2J"], r"\x1b[2J is not a bundle"),
        (["--url", "localhost:8000"], "looks like http://"),
        (["--false-alarm-rate", "1e-9"], "calibration images"),
        (["--overlays", EXAMPLES / "cat.jpg"], "File exists"),
    ],
)
def test_a_mistake_is_one_line(options, cause):
    assert cause in one_line(steadygaze("classify", EXAMPLES, "--device", "cpu", *options))


def test_an_overlay_is_not_written_through_a_dangling_symlink(tmp_path):
    (tmp_path / "cat-heatmap.jpg").symlink_to(tmp_path / "elsewhere")
    assert steadygaze("classify", EXAMPLES / "cat.jpg", "--overlays", tmp_path).returncode == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cat-heatmap-2.jpg", "cat-heatmap.jpg"]


def unprivileged(*arguments):
    # Root can read anything, until it gives up that capability.
    dropping = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    return subprocess.run([*dropping, *COMMAND, *arguments], capture_output=True, text=True)


def test_a_forbidden_bundle_or_image_is_not_called_missing(folder, toy, tmp_path):
    for forbidden in (folder, toy):
        forbidden.chmod(0)
    bundle = unprivileged("classify", EXAMPLES, "--model", toy)
    images = unprivileged("calibrate", "cifar10", "--data", folder / "deeper", "--out", tmp_path / "out")
    for forbidden in (folder, toy):
        forbidden.chmod(0o700)
    assert "Permission denied" in one_line(bundle)
    assert "Permission denied" in one_line(images)


@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_an_unreadable_subfolder_is_named_and_the_rest_is_classified(folder, mode):
    (folder / "b.png").unlink()
    (folder / "deeper").chmod(mode)
    result = unprivileged("classify", folder)
    (folder / "deeper").chmod(0o700)
    assert (result.returncode, result.stdout.splitlines()[-1].split()[0]) == (1, "cat")
    assert "deeper: the folder cannot be read: Permission denied" in result.stderr

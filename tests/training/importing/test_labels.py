import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from timm.data.imagenet_info import ImageNetInfo
from torchvision.models import AlexNet_Weights

from pictures import CAT
from steadygaze.errors import ParameterError
from steadygaze.imaging.folders import find_labelled_images
from steadygaze_training.importing.labels import folder_aliases, imagenet_labels, parse_labels, read_labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "\ufeffcat\r\nhot dog\r\nit's\r\n"),
        ("l.txt", "2: it's\n0: cat\n1: hot dog"),
        ("l.txt", "1 hot dog\n0 cat\n2 it's"),
        ("l.csv", "name,id\nhot dog,1\ncat,0\nit's,2"),
        ("l.txt", "0 - cat\n1 - hot dog\n2 - it's"),
        ("l.json", '[[1, "hot dog"], [0, "cat"], [2, "it\'s"]]'),
        ("l.csv", "index,name\n0,cat\n1,hot dog\n2,it's"),
        ("l.txt", "0: 'cat',\n1: 'hot dog',\n2: \"it's\","),
        ("l.txt", "{0: 'cat',\n 2: \"it's\",\n 1: 'hot dog'}"),
        ("l.txt", "['cat', 'hot dog', \"it's\"]"),
        ("l.txt", "n02123045 cat\nn07697537 hot dog\nn00000001 it's"),
        ("l.json", '{"1": ["n2", "hot dog"], "0": ["n1", "cat"], "2": ["n3", "it\'s"]}'),
        ("l.json", '{"hot dog": 1, "it\'s": 2, "cat": 0}'),
        ("config.json", '{"width": 3, "id2label": {"0": "cat", "1": "hot dog", "2": "it\'s"}}'),
    ],
)
def test_label_files_as_people_have_them_give_the_same_names(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name) == ["cat", "hot dog", "it's"]


@pytest.mark.parametrize(
    "names",
    [["1 euro", "2 euro"], ["0 stars", "1 star", "2 stars"], ["3", "1"], ["grade 1", "grade 0"], ["[x]", "[y]"]],
)
def test_names_that_look_like_indices_or_lists_stay_whole(names):
    assert parse_labels("\n".join(names)) == names


@given(st.lists(st.text(min_size=1).map(lambda name: f"<{name}>"), min_size=2, unique=True), st.randoms())
def test_any_names_in_any_order_come_back_by_their_index(names, random):
    pairs = random.sample(list(enumerate(names)), len(names))
    assert parse_labels(json.dumps(dict(pairs))) == parse_labels(repr(dict(pairs))) == names


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.txt", "a\nb".encode("utf-16"), "not UTF-8"),
        ("labels.txt", "a\nb".encode("utf-16-le"), "not UTF-8"),
        ("labels.txt", b"a\n\nb", "no empty line"),
        ("labels.txt", b"", "two or more names"),
        ("labels.txt", b"a\nb\na", "two classes 'a'"),
        ("labels.txt", b"0: a\n0: b", "index 0 twice"),
        ("labels.txt", b"0 a\n2 b\n2 c", "index 2 twice"),
        ("labels.txt", b"2 a\n1 b\n3 c", "no name for the index 0"),
        ("labels.txt", b"1: a\n2: b", "no name for the index 0"),
        ("labels.txt", b"{0: 'a', 1: 'b', 1: 'c'}", "index 1 twice"),
        ("labels.txt", b"{0: 'a', 1: exit()}", "neither JSON nor"),
        ("labels.json", b'{"0": "a", "1": "b", "1": "c"}', "index 1 twice"),
        ("labels.json", b'{"n1": "a", "n2": "b"}', "maps neither"),
        ("labels.json", b'"ab"', "not a list"),
    ],
)
def test_a_label_file_that_could_be_misread_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ParameterError, match=cause):
        read_labels(tmp_path / name)


def test_imagenets_two_cranes_are_told_apart_and_its_folders_go_by_wordnet_id_or_by_name(tmp_path):
    info = ImageNetInfo()
    labels = parse_labels("\n".join(info.index_to_description(index).split(",")[0] for index in range(1000)))
    assert (labels[0], labels[134], labels[517]) == ("tench", "crane (134)", "crane (517)")
    assert imagenet_labels() == AlexNet_Weights.DEFAULT.meta["categories"]
    for name in (info.index_to_label_name(517), "crane bird", "goldfish"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "one.jpg").write_bytes(CAT)
    assert list(find_labelled_images(tmp_path, labels, folder_aliases(labels)).values()) == [134, 1, 517]

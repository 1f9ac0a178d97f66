import pytest

from steadygaze.cli.environment import read_settings
from steadygaze.errors import ParameterError

SERVICE_LINKS = {
    "STEADYGAZE_SERVICE_HOST": "10.0.0.1",
    "STEADYGAZE_SERVICE_PORT": "8000",
    "STEADYGAZE_SERVICE_PORT_HTTP": "8000",
    "STEADYGAZE_PORT": "tcp://10.0.0.1:8000",
    "STEADYGAZE_PORT_8000_TCP": "tcp://10.0.0.1:8000",
    "STEADYGAZE_PORT_8000_TCP_ADDR": "10.0.0.1",
    "STEADYGAZE_METRICS_PORT": "tcp://10.0.0.2:9464",
}


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [("API_KEY", "API_KEYS"), ("ONFLAG", "ON_FLAG"), ("BUNDLE", "BUNDLES"), ("reveal_label", "REVEAL")],
)
def test_an_unknown_variable_is_refused_with_the_nearest_name_and_without_its_value(wrong, nearest):
    with pytest.raises(ParameterError, match=f"did you mean STEADYGAZE_{nearest}") as refusal:
        read_settings({}, {f"STEADYGAZE_{wrong}": "secret"})
    assert "secret" not in str(refusal.value)


def test_the_variables_that_kubernetes_makes_change_nothing():
    assert read_settings({}, SERVICE_LINKS) == read_settings({}, {})
    assert read_settings({}, SERVICE_LINKS | {"STEADYGAZE_PORT": "9"}).port == 9


@pytest.mark.parametrize(("options", "variables"), [({"api_keys": "a"}, {}), ({}, {"STEADYGAZE_API_KEYS": "a"})])
def test_the_clients_key_is_spared_beside_the_servers(options, variables):
    (key,) = read_settings(options, variables | {"STEADYGAZE_API_KEY": "b"}).api_keys
    assert key.secret.get_secret_value() == "a"


@pytest.mark.parametrize("keys", ["a,b", "a\nb\n", "\ufeffa\r\nb\r\n", " a, b ,"])
def test_keys_can_be_listed_as_a_file_lists_them(keys):
    assert [key.secret.get_secret_value() for key in read_settings({"api_keys": keys}, {}).api_keys] == ["a", "b"]


@pytest.mark.parametrize("keys", ["first second", "first\tsecond"])
def test_keys_that_nobody_could_match_stop_the_start(keys):
    with pytest.raises(ParameterError, match="commas or line breaks") as refusal:
        read_settings({"api_keys": keys}, {})
    assert "first" not in str(refusal.value)

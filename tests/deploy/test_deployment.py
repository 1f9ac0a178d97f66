import json
import re
import shutil
import socket
import subprocess
import tomllib
from contextlib import suppress

import httpx
import pytest
import yaml
from packaging.requirements import Requirement

from pictures import ATTACKED, CAT, DATA, ROOT
from serving import eventually, program, serving
from steadygaze.settings import Settings

DEPLOY = ROOT / "deploy"


def output(name, *arguments):
    result = subprocess.run([program(name), *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compose(*files):
    options = [word for file in files for word in ("-f", file)]
    return json.loads(output("docker-compose", *options, "config", "--format", "json"))["services"]


def assert_real_settings(names):
    ours = {name.removeprefix("STEADYGAZE_").lower() for name in names if name.startswith("STEADYGAZE_")}
    assert ours
    assert ours <= Settings.model_fields.keys()


def test_compose_publishes_on_loopback_and_needs_no_gpu_and_no_password():
    services = compose("docker-compose.yml")
    scraped = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())["scrape_configs"][0]
    environment = services["steadygaze"]["environment"]
    assert services.keys() == {"steadygaze", "prometheus", "grafana"}
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert int(services["steadygaze"]["mem_limit"]) == 7 * 2**30
    assert "deploy" not in services["steadygaze"]
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert scraped["static_configs"][0]["targets"] == [f"steadygaze:{environment['STEADYGAZE_METRICS_PORT']}"]
    assert_real_settings(environment)


def test_one_more_compose_file_gives_the_gpu():
    service = compose("docker-compose.yml", "docker-compose.gpu.yml")["steadygaze"]
    stages = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", (ROOT / "Dockerfile").read_text(), re.M | re.S))
    final = stages[service["build"]["target"]]
    assert re.search(r"^ENV .*STEADYGAZE_DEVICE=cuda", final, re.M)
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64", final, re.M)
    assert re.search(r"^RUN pip install .*\[cuda\]", stages[re.search(r"COPY --from=(\S+)", final)[1]], re.M)
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert_real_settings(service["environment"])


@pytest.mark.parametrize("extra", [[], ["cuda"]])
@pytest.mark.parametrize(
    ("system", "machine"),
    [("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("win32", "ARM64"), ("darwin", "arm64")],
)
def test_each_platform_gets_exactly_one_runtime(system, machine, extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for name in extra for line in project["optional-dependencies"][name]]
    platform = {"sys_platform": system, "platform_machine": machine}
    names = {one.name for one in map(Requirement, lines) if not one.marker or one.marker.evaluate(platform)}
    assert len(names & {"onnxruntime", "onnxruntime-gpu"}) == 1


def test_the_images_pins_satisfy_the_projects_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (DEPLOY / "constraints.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"]):
        assert pins[requirement.name] in requirement.specifier
    assert "torch" not in pins


@pytest.mark.parametrize(("overlay", "image", "gpus"), [("base", "steadygaze:cpu", None), ("gpu", "steadygaze:gpu", 1)])
def test_kustomize_gives_probed_replicas_and_an_autoscaler(server, overlay, image, gpus):
    built = output("kubectl", "kustomize", DEPLOY / "kubernetes" / overlay)
    objects = {document["kind"]: document["spec"] for document in yaml.safe_load_all(built)}
    pod = objects["Deployment"]["template"]
    (container,) = pod["spec"]["containers"]
    assert objects.keys() == {"Deployment", "Service", "HorizontalPodAutoscaler"}
    assert objects["Service"]["selector"] == pod["metadata"]["labels"]
    assert (container["image"], container["resources"]["limits"].get("nvidia.com/gpu")) == (image, gpus)
    assert pod["spec"]["terminationGracePeriodSeconds"] > Settings().shutdown_timeout
    assert_real_settings(variable["name"] for variable in container["env"])
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200


def test_compose_and_kubernetes_can_add_a_store_that_the_service_accepts(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMORY_PASSWORD", "pass")
    services = compose("docker-compose.yml", "docker-compose.memory.yml")
    assert "ports" not in services["valkey"]
    assert Settings(memory_url=services["steadygaze"]["environment"]["STEADYGAZE_MEMORY_URL"]).memory_url
    shutil.copytree(DEPLOY / "kubernetes", tmp_path / "steadygaze")
    (tmp_path / "kustomization.yaml").write_text("resources: [steadygaze/gpu]\ncomponents: [steadygaze/memory]\n")
    built = {
        (one["kind"], one["metadata"]["name"]): one["spec"]
        for one in yaml.safe_load_all(output("kubectl", "kustomize", tmp_path))
    }
    url = built["Deployment", "steadygaze"]["template"]["spec"]["containers"][0]["env"][-1]["value"]
    host = url.rpartition("@")[2]
    assert Settings(memory_url=url).memory_url
    assert built["Service", host]["selector"] == built["Deployment", host]["template"]["metadata"]["labels"]


def test_each_alert_fires_when_it_should_and_only_then():
    assert "SUCCESS" in output("promtool", "test", "rules", DATA / "alerts.test.yml")


def test_a_real_prometheus_scrapes_two_workers_and_answers_every_dashboard_query(tmp_path):
    dashboard = json.loads((DEPLOY / "grafana" / "dashboards" / "steadygaze.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    configuration = shutil.copytree(DEPLOY / "prometheus", tmp_path / "etc") / "prometheus.yml"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [program("prometheus"), f"--config.file={configuration}", f"--web.listen-address={address}"]

    def values(query):
        with suppress(httpx.TransportError, json.JSONDecodeError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()
            return [float(series["value"][1]) for series in reply["data"]["result"] if series["value"][1] != "NaN"]

    with serving("--workers", 2, "--metrics-port", 0) as server:
        target = httpx.URL(server.ready["metrics_url"]).netloc.decode()
        configuration.write_text(configuration.read_text().replace("steadygaze:9464", target).replace("15s", "1s"))
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
            try:
                for total in (10, 20):
                    for file in [CAT, ATTACKED] * 5:
                        server.http.post("/v1/classify", content=file, headers={"Connection": "close"})
                    eventually(lambda total=total: values("sum(steadygaze_predictions_total)") == [total])
                assert values("sum(steadygaze_flags_total)") == [10]
                assert [query for query in queries if not values(query.replace("$__rate_interval", "1m"))] == []
                alerting = set(re.findall(r"steadygaze_\w+", (DEPLOY / "prometheus" / "alerts.yml").read_text()))
                assert [name for name in alerting if not values(name)] == []
            finally:
                prometheus.terminate()

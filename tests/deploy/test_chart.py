"""The Helm chart on a real API server, and its rendered coordinator under `podman kube play`."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import neurofed
from containers import CHART, GATEWAY, HARDENED, NODE_IMAGE, NODE_MODULES, ROOT, VERSION, ask, attempt, get, logs, run
from neurofed_node.stewardship.policy import Policy
from support.datasets import plan, write_site
from support.federation import wait_for

EVERYTHING = "--values", Path(__file__).with_name("everything.yaml")
NODE_ALONE = "--values", ROOT / "k8s" / "example-node-values.yaml"
CUSTOM = {
    "ServiceMonitor": "prometheus-operator/monitoring.coreos.com/v1",
    "PrometheusRule": "prometheus-operator/monitoring.coreos.com/v1",
    "TCPRoute": "gateway-api/gateway.networking.k8s.io/v1alpha2",
}


def render(*options):
    return [
        item for item in yaml.safe_load_all(run("helm", "template", "fed", CHART, "--namespace=test", *options)) if item
    ]


def pod_of(objects, name):
    return next(item for item in objects if (item["kind"], item["metadata"]["name"]) == ("Deployment", name))["spec"][
        "template"
    ]["spec"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An API server with no kubelet, and a namespace under Pod Security "restricted"."""
    folder = tmp_path_factory.mktemp("cluster")
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:16443", "certificate-authority": str(folder / "certs" / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    commands = (
        "etcd --listen-client-urls=http://127.0.0.1:23790 --advertise-client-urls=http://127.0.0.1:23790",
        "kube-apiserver --etcd-servers=http://127.0.0.1:23790 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        "--secure-port=16443 --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv "
        "--authorization-mode=RBAC --service-account-key-file=accounts.key "
        "--service-account-signing-key-file=accounts.key "
        "--service-account-issuer=https://127.0.0.1:16443 --service-cluster-ip-range=10.96.0.0/24",
    )
    environment = {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder / "cache")}
    with ExitStack() as stack:
        for command in commands:
            stack.callback(
                stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=subprocess.DEVNULL)).kill
            )
        wait_for(lambda: attempt("kubectl", "get", "--raw=/readyz", env=environment).returncode == 0)
        run("kubectl", "create", "namespace", "test", env=environment)
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        run("kubectl", "label", "namespace", "test", *levels, env=environment)
        yield environment


def validate(cluster, objects):
    strict = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    return attempt("kubectl", "apply", *strict, "--filename=-", input=yaml.safe_dump_all(objects), env=cluster)


@pytest.mark.parametrize("values", [(), NODE_ALONE, EVERYTHING], ids=["coordinator", "node", "everything"])
def test_the_chart_passes_strict_validation_under_restricted(cluster, values):
    run("helm", "lint", "--strict", CHART, *values)
    objects = [item for item in render(*values) if item["kind"] not in CUSTOM]
    checked = validate(cluster, objects)
    assert checked.returncode == 0, checked.stderr

    weakened = next(item for item in objects if item["kind"] == "Deployment")
    weakened["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"] = False
    assert "violate PodSecurity" in validate(cluster, [weakened]).stderr


def test_custom_resources_match_their_projects_schemas():
    custom = [item for item in render(*EVERYTHING) if item["kind"] in CUSTOM]
    assert {item["kind"] for item in custom} == CUSTOM.keys()
    for item in custom:
        script = f"import {{ {item['kind']} as Kind }} from '@kubernetes-models/{CUSTOM[item['kind']]}';"
        command = "node", "--input-type=module", "--eval", script + "new Kind(JSON.parse(process.argv[1])).validate()"
        run(*command, json.dumps(item), cwd=NODE_MODULES)
        assert attempt(*command, json.dumps(item | {"spec": {}, "metadata": 7}), cwd=NODE_MODULES).returncode


def test_a_node_asks_for_its_gpu_and_only_reads_its_data(tmp_path):
    objects = render(*EVERYTHING)
    gpu, cpu = (pod_of(objects, f"fed-node-{name}") for name in ("gpu", "cpu"))

    assert gpu["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert "nvidia.com/gpu" not in cpu["containers"][0]["resources"]["limits"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "bids", "readOnly": True}} in gpu["volumes"]
    maps = {item["metadata"]["name"]: item["data"] for item in objects if item["kind"] == "ConfigMap"}
    (tmp_path / "policy.yaml").write_text(maps.pop("fed-node-gpu")["policy.yaml"])
    assert Policy.load(tmp_path / "policy.yaml").until.year == 2030
    (dashboards,) = maps.values()
    assert json.loads(dashboards["neurofed-health.json"]) == json.loads((CHART / "dashboards/health.json").read_text())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("coordinator.replicas=2", "replicas"),
        ("coordinator.publicAddress=https://example.org", "publicAddress"),
        ("coordinator.enabled=false", "nothing to install"),
        ("nodes.a.gpus=1", "Set nodes.a."),
    ],
)
def test_wrong_values_are_refused(setting, message):
    assert message in attempt("helm", "template", CHART, "--set", setting).stderr


def test_the_claim_survives_an_upgrade_and_an_uninstall(cluster):
    def claim():
        return run("kubectl", "get", "pvc", "fed-coordinator", "--output=jsonpath={.metadata.uid}", env=cluster)

    assert "exec deploy/fed-coordinator -- neurofed invite" in run("helm", "install", "fed", CHART, env=cluster)
    first = claim()
    notes = run("helm", "upgrade", "fed", CHART, *NODE_ALONE, "--set=coordinator.enabled=true", env=cluster)
    assert "create secret generic neurofed-invitation" in notes
    run("helm", "uninstall", "fed", env=cluster)
    assert claim() == first


def test_the_plain_manifests_are_the_charts_and_it_is_this_version(tmp_path):
    run("make", "manifests", f"MANIFESTS={tmp_path}", cwd=ROOT)
    for path in tmp_path.iterdir():
        assert (ROOT / "k8s" / "manifests" / path.name).read_text() == path.read_text(), "Run `make manifests`."
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == VERSION


def test_the_rendered_coordinator_accepts_a_node_and_resumes_its_run_after_an_upgrade(tmp_path):
    def play(*settings):
        objects = render(f"--set=coordinator.publicAddress={GATEWAY}:7443", *settings)
        (container,) = pod_of(objects, "fed-coordinator")["containers"]
        for port in container["ports"]:  # in place of the Services, which podman does not have
            port["hostPort"] = port["containerPort"]
        # Podman would run this as curl, which the image does not have. The paths are fetched below.
        probes = [container.pop(f"{kind}Probe")["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
        (tmp_path / "pod.yaml").write_text(yaml.safe_dump_all(item for item in objects if item["kind"] == "Deployment"))
        run("podman", "kube", "play", "--replace", "--network=podman", tmp_path / "pod.yaml")
        name = run("podman", "ps", "--filter=name=fed-coordinator.*-coordinator", "--format={{.Names}}").strip()
        wait_for(lambda: "Listening" in logs(name))
        assert {get(f"http://{GATEWAY}:9464{path}") for path in probes} == {"ok\n"}
        return name

    coordinator, login = play(), tmp_path / "login.json"
    write_site(tmp_path / "bids", people=50)
    (tmp_path / "invitation").write_text(run("podman", "exec", coordinator, "neurofed", "invite", "site"))
    neurofed.login(
        run("podman", "exec", coordinator, "neurofed", "invite", "ada", "--role=researcher").strip(), login=login
    )
    # The node gets the chart's own arguments, with its invitation where the Secret would be.
    arguments = pod_of(render(*NODE_ALONE), "fed-node-site")["containers"][0]["args"]
    mounts = f"--volume={tmp_path}/bids:/data:ro", f"--volume={tmp_path}/invitation:/run/secrets/neurofed/invitation:ro"
    run("podman", "run", "--detach", "--name=node", *HARDENED, *mounts, NODE_IMAGE, *arguments)
    run_id = neurofed.submit(plan(rounds=40, sites=["site"], training={"epochs": 2, "patience": 40}), login=login)
    wait_for(lambda: neurofed.runs(login=login)[0].rounds >= 2)

    run("podman", "stop", coordinator)  # SIGTERM, as from the kubelet
    coordinator = play("--set=logFormat=text")

    assert neurofed.watch(run_id, login=login, progress=False).rounds == 40
    assert f"Run {run_id} starts at round" in logs(coordinator)
    assert f"Run {run_id} starts at round 1." not in logs(coordinator)
    assert [site["state"] for site in ask(coordinator, "sites")] == ["online"]

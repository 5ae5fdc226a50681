"""A real etcd and kube-apiserver on loopback. There is no controller and no kubelet, so no pod runs."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.deploy.programs import run, running
from tests.servers import free_port, wait_for, write_certificate

# Stand-ins for the operators' own definitions: these take any spec.
_CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ServingRuntime": "serving.kserve.io/v1alpha1",
    "InferenceService": "serving.kserve.io/v1beta1",
}


@dataclass(frozen=True)
class Cluster:
    folder: Path

    def kubectl(self, *arguments, **options):
        return self._run("kubectl", "--warnings-as-errors", *arguments, **options)

    def helm(self, *arguments, **options):
        return self._run("helm", *arguments, **options)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-ojson"))

    def create(self, document, *flags):
        return json.loads(self.kubectl("create", "-f-", "-ojson", *flags, stdin=json.dumps(document)))

    def admit_pod(self, spec):
        """The pod as the API server would store it, under the strictest Pod Security Standard."""
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        return self.create(pod, "--dry-run=server")["spec"]

    def _run(self, *command, **options):
        return run(*command, HOME=str(self.folder), KUBECONFIG=str(self.folder / "config"), **options)


@contextmanager
def local_cluster(folder):
    store, peer, url = (f"{scheme}://127.0.0.1:{free_port()}" for scheme in ("http", "http", "https"))
    token, cluster = secrets.token_hex(), Cluster(folder)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    write_certificate(folder)
    etcd = f"""etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}
        --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    api_server = f"""kube-apiserver --etcd-servers={store}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={url.rpartition(":")[2]} --endpoint-reconciler-type=none --token-auth-file=tokens
        --tls-cert-file=cert.pem --tls-private-key-file=key.pem --service-cluster-ip-range=10.96.0.0/24
        --service-account-key-file=key.pem --service-account-signing-key-file=key.pem
        --service-account-issuer=test --disable-admission-plugins=ServiceAccount"""
    with ExitStack() as stack:
        for command in (etcd, api_server):
            stack.enter_context(running(folder, *command.split()))
        trusting, headers = (
            ssl.create_default_context(cafile=folder / "cert.pem"),
            {"Authorization": f"Bearer {token}"},
        )
        http = stack.enter_context(
            httpx.Client(base_url=url, verify=trusting, headers=headers, trust_env=False)
        )

        def is_up():
            with suppress(httpx.TransportError):
                return all(http.get(path).is_success for path in ("/readyz", "/api/v1/namespaces/default"))

        wait_for(is_up, 120)
        cluster.kubectl(
            "config", "set-cluster", "c", f"--server={url}", f"--certificate-authority={folder}/cert.pem"
        )
        cluster.kubectl("config", "set-credentials", "u", f"--token={token}")
        cluster.kubectl("config", "set-context", "c", "--cluster=c", "--user=u")
        cluster.kubectl("config", "use-context", "c")
        cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        for kind, api_version in _CUSTOM_KINDS.items():
            cluster.create(_definition(kind, *api_version.split("/")))
        cluster.kubectl("wait", "--for=condition=Established", "--all", "customresourcedefinitions")
        yield cluster


def _definition(kind, group, version):
    plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": anything}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }

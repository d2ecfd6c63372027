"""Credentials for a Kubernetes API server, from a kubeconfig or a pod's service account."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import shutil
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client, config
from kubernetes.config import incluster_config, kube_config

from tpunb import settings
from tpunb.errors import ClusterError

_GET_CREDENTIALS = "gcloud container clusters get-credentials CLUSTER --location LOCATION"
_GKE_PLUGIN = "gke-gcloud-auth-plugin"


class Login:
    def __init__(self, context: str | None) -> None:
        self._lock = threading.Lock()
        self._plugin: dict[str, Any] = {}
        self.context: str | None = None  # None in a pod that has no kubeconfig
        self.is_inside = context is None and settings.in_pod() and not settings.kubeconfig()
        self.configuration: Any = client.Configuration()
        self.namespace = "default"
        self.reload(context)

    def reload(self, context: str | None = None) -> None:
        """The user may have logged in again, or a token may have been revoked early."""
        configuration = client.Configuration()
        configuration.retries = False
        try:
            with self._lock, self._plugin_failures():
                if self.is_inside:
                    self._load_service_account(configuration)
                else:
                    self._load_kubeconfig(context or self.context, configuration)
        except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError) as error:
            # A YAML error would quote the file's lines, which hold secrets.
            cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error
            raise ClusterError(
                f"Cannot use the Kubernetes credentials: {cause}",
                f"Get them with: {_GET_CREDENTIALS}",
            ) from None
        self.configuration = configuration

    def headers(self) -> dict[str, str]:
        """Renews a token that is about to expire."""
        with self._lock, self._plugin_failures():
            return {s["key"]: s["value"] for s in self.configuration.auth_settings().values()}

    def tls(self) -> ssl.SSLContext:
        known = self.configuration
        context = ssl.create_default_context(cafile=known.ssl_ca_cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' CAs fail it
        if not known.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if known.cert_file:
            context.load_cert_chain(known.cert_file, known.key_file)
        return context

    def expired(self, detail: str = "") -> ClusterError:
        return ClusterError(
            f"Your Kubernetes login{f' for {self.context}' if self.context else ''} has expired, "
            "or was refused.",
            detail,
            f"Log in again with: gcloud auth login && {_GET_CREDENTIALS}",
        )

    def _load_service_account(self, configuration: Any) -> None:
        config.load_incluster_config(configuration)
        folder = Path(incluster_config.SERVICE_TOKEN_FILENAME).parent
        self.namespace = (folder / "namespace").read_text().strip()

    def _load_kubeconfig(self, context: str | None, configuration: Any) -> None:
        if not (files := settings.kubeconfig()):
            raise ClusterError(
                "There is no kubeconfig, so tpunb cannot look for a RayCluster.",
                f"Get one with: {_GET_CREDENTIALS}",
                "Or use local for the emulator, or a dashboard's address, like http://HEAD:8265.",
            )
        merged = kube_config.KubeConfigMerger(files).config
        contexts = {entry["name"]: entry["context"].value for entry in merged["contexts"]}
        self.context = context or merged.safe_get("current-context")
        if self.context not in contexts:
            raise ClusterError(
                f"The kubeconfig has no context {self.context!r}.",
                f"Give --context one of: {', '.join(contexts)}.",
            )
        chosen = contexts[self.context]
        self.namespace = chosen.get("namespace") or "default"
        users = {entry["name"]: entry.value.get("user") for entry in merged.safe_get("users") or []}
        self._plugin = (users.get(chosen.get("user")) or {}).get("exec") or {}
        config.load_kube_config(files, self.context, configuration, persist_config=False)

    @contextlib.contextmanager
    def _plugin_failures(self) -> Iterator[None]:
        """The client only logs a plugin's failure, and then goes on as an anonymous user."""
        logged = logging.handlers.BufferingHandler(100)
        logged.addFilter(
            lambda record: record.module == "kube_config" and record.levelno >= logging.ERROR
        )
        logging.getLogger().addHandler(logged)
        try:
            yield
        finally:
            logging.getLogger().removeHandler(logged)
        if not logged.buffer:
            return
        command = self._plugin.get("command", "")
        if command and not shutil.which(command):
            install = f"Install it with: gcloud components install {_GKE_PLUGIN}"
            raise ClusterError(
                f"The kubeconfig logs in with {command}, which is not on this kernel's PATH.",
                install
                if _GKE_PLUGIN in command
                else self._plugin.get("installHint", "Install it."),
            )
        raise self.expired(logged.buffer[0].getMessage()[:500])


def context_names() -> list[str]:
    if files := settings.kubeconfig():
        with contextlib.suppress(config.ConfigException, yaml.YAMLError, OSError, TypeError):
            return [context["name"] for context in config.list_kube_config_contexts(files)[0]]
    return []

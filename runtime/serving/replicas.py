"""`--replicas`: a model's deployment on Ray Serve."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from runtime.backends.names import backend_named
from runtime.errors import BackendError
from runtime.serving.cluster import cluster
from runtime.serving.replica import Replica
from runtime.serving.settings import Settings

_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_ONGOING_REQUESTS = 1 << 20  # Serve is to queue none: the app takes them or refuses them at once
_HEALTH_CHECK_SECONDS = 2


@contextmanager
def deployed(settings: Settings, count: int) -> Iterator[DeploymentHandle]:
    """All replicas are ready when the block starts."""
    with cluster():
        settings, gpus = _placed(settings, count)
        deployment = serve.deployment(
            Replica,
            num_replicas=count,
            ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
            max_ongoing_requests=_ONGOING_REQUESTS,
            max_constructor_retry_count=count,
            health_check_period_s=_HEALTH_CHECK_SECONDS,
            request_router_config=RequestRouterConfig(request_router_class=_BY_SESSION),
            logging_config={"enable_access_log": False},
        )
        name = f"fusewright-{secrets.token_hex(4)}"  # a cluster may have other servers
        try:
            yield _run(deployment.bind(settings), name)
        finally:
            serve.delete(name)


def _placed(settings: Settings, count: int) -> tuple[Settings, int]:
    """With the backend decided, and the GPUs that a replica takes. Ray hands out cards to CUDA alone."""
    backend = backend_named(settings.backend)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if backend == "auto":
        backend = "cuda" if gpus else "cpu"
    is_cuda = backend.startswith("cuda")
    if is_cuda and (free := int(ray.available_resources().get("GPU", 0))) < count:
        raise BackendError(f"--replicas {count} needs a GPU for each, and the cluster has {free} free of {gpus}")
    return replace(settings, model=settings.model.absolute(), backend=backend), int(is_cuda)


def _run(application: serve.Application, name: str) -> DeploymentHandle:
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        status = serve.status().applications[name].deployments[Replica.__name__]
        cause = (status.message.strip() or str(error)).splitlines()[-1]  # of the replica's traceback
        raise BackendError(f"a replica cannot start: {cause}") from error

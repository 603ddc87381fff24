"""Run gmb's functions on a Dask cluster.

The scheduler does not need gmb: tasks name their function, and their arguments and results are built-in types.
"""

import logging
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import gmb
from gmb.errors import ClusterError, Parameter
from gmb.progress import ProgressCallback

if TYPE_CHECKING:
    from distributed import Client, Future, WorkerPlugin

_CONNECTION_TIMEOUT_SECONDS = 5
_WORKER_REFRESH_SECONDS = 5
"""The longest time that a worker that has just joined waits for a task."""
_POLL_INTERVAL_SECONDS = 0.02

type WorkerFunction[A, R] = Callable[[A, int], R]
"""A module-level function of gmb. It takes one argument and its worker's thread count."""


class Cluster:
    """A connection to a Dask scheduler. Its methods raise `ClusterError` if a task or the connection fails."""

    def __init__(self, client: Client, plugin_name: str, progress: ProgressCallback) -> None:
        self._client = client
        self._plugin_name = plugin_name
        self._progress = progress

    def get_thread_counts(self) -> dict[str, int]:
        """Return each worker's thread count by URL. Blocks until there is a worker, as a batch queue can be slow."""
        with _translate_dask_errors():
            while not (thread_counts := self._client.nthreads()):
                self._progress("Waiting for a worker", 0, 0)
                time.sleep(0.2)
        return dict(thread_counts)

    def run_on_workers[A, R](self, function: WorkerFunction[A, R], argument: A) -> list[R]:
        """Call `function` once on each worker, and return the results."""
        with _translate_dask_errors():
            futures = [self._submit_task(function, argument, worker_url) for worker_url in self.get_thread_counts()]
            return [future.result() for future in futures]

    def map_unordered[A, R](
        self, function: WorkerFunction[A, R], arguments: Iterable[A], max_pending_tasks: Callable[[int], int]
    ) -> Iterator[R]:
        """Call `function` on each of `arguments`, and yield the results in order of completion.

        Args:
            function: The function to call on the workers.
            arguments: One argument per task.
            max_pending_tasks: From a worker's thread count to the number of tasks it is assigned at a time. This
                bounds the memory of uncollected results.
        """
        from distributed import as_completed

        remaining = deque(arguments)
        assignments: dict[Future, str] = {}
        completed = as_completed(loop=self._client.loop)
        with _translate_dask_errors():
            while remaining or assignments:
                for worker_url in self._list_free_slots(assignments.values(), max_pending_tasks)[: len(remaining)]:
                    future = self._submit_task(function, remaining.popleft(), worker_url)
                    assignments[future] = worker_url
                    completed.add(future)
                # A blocking `next` would leave new workers idle until a task completes, which can take hours.
                deadline = time.monotonic() + _WORKER_REFRESH_SECONDS
                while not completed.has_ready() and time.monotonic() < deadline:
                    time.sleep(_POLL_INTERVAL_SECONDS)
                for future in completed.next_batch(block=False):
                    del assignments[future]
                    yield future.result()

    def _list_free_slots(self, assigned_urls: Iterable[str], max_pending_tasks: Callable[[int], int]) -> list[str]:
        """List each worker's URL once per task that it can accept, with the least loaded workers first.

        Dask's own placement assumes one thread per task, so it could assign two training runs to one worker.
        """
        pending_counts = Counter(assigned_urls)
        slots = sorted(
            (slot_index, worker_url)
            for worker_url, thread_count in self.get_thread_counts().items()
            for slot_index in range(pending_counts[worker_url], max_pending_tasks(thread_count))
        )
        return [worker_url for _, worker_url in slots]

    def _submit_task[A, R](self, function: WorkerFunction[A, R], argument: A, worker_url: str) -> Future:
        def run_task(plugin_name: str, *task: object) -> Any:  # local, so that it is pickled by value
            return import_module("distributed").get_worker().plugins[plugin_name].call_function(*task)

        task = function.__module__, function.__name__, argument
        return self._client.submit(
            run_task, self._plugin_name, *task, pure=False, workers=[worker_url], allow_other_workers=True
        )


@contextmanager
def open_cluster(scheduler_url: str | None, progress: ProgressCallback) -> Iterator[Cluster | None]:
    """Connect to a Dask scheduler. Yield None if `scheduler_url` is None."""
    if scheduler_url is None:
        yield None
        return
    progress("Connecting to the cluster", 0, 0)
    with _connect_client(scheduler_url) as client:
        plugin_name = f"gmb-{uuid.uuid4().hex}"  # clients of several versions can share a cluster
        with _translate_dask_errors():
            client.register_plugin(_create_worker_plugin(gmb.__version__), plugin_name)
        try:
            yield Cluster(client, plugin_name, progress)
        finally:
            if client.status == "running":
                with suppress(OSError):  # the scheduler or a worker has just exited
                    client.unregister_worker_plugin(plugin_name)


def _connect_client(scheduler_url: str) -> Client:
    try:
        from distributed import Client
    except ImportError as error:
        raise ClusterError(
            t"{Parameter('scheduler')} needs Dask. In gmbformer's checkout: pip install '.[dask]'"
        ) from error

    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs tracebacks of the errors below
    try:
        return Client(scheduler_url, timeout=_CONNECTION_TIMEOUT_SECONDS, set_as_default=True)
    except TypeError as error:  # Dask's error for a tls:// URL without a certificate
        raise ClusterError(
            f"Cannot connect to {scheduler_url}: {error} Set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, "
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY."
        ) from error
    except (OSError, ValueError) as error:
        cause = error.__cause__ or error
        raise ClusterError(
            f"No Dask scheduler responds at {scheduler_url} (expected a URL such as tcp://host:8786): {cause}"
        ) from error


def _create_worker_plugin(client_version: str) -> WorkerPlugin:
    """Create the plugin that checks each worker's installation and runs its tasks. Workers that join later get it too.

    The class is local and uses no global of gmb, so it is pickled by value and also loads where gmb is missing.
    """
    from distributed import WorkerPlugin

    class TaskRunner(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            self._worker_description = f"The worker at {worker.address}"
            self._thread_count = worker.state.nthreads

        def call_function(self, module_name: str, function_name: str, argument: object) -> Any:
            try:
                worker_version = import_module("gmb").__version__
                if worker_version != client_version:
                    raise ImportError(f"it has gmbformer {worker_version}, and the client has {client_version}")
                errors = import_module("gmb.errors")
                try:
                    return getattr(import_module(module_name), function_name)(argument, self._thread_count)
                except (errors.GmbError, OSError) as error:
                    raise errors.ClusterError(t"{self._worker_description} failed: {error}") from None
            except ImportError as error:
                raise ImportError(f"{self._worker_description} lacks a required package ({error}).") from None

    return TaskRunner()


@contextmanager
def _translate_dask_errors() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except ImportError as error:  # a worker without gmb cannot raise `ClusterError`
        raise ClusterError(f"{error} Install gmbformer {gmb.__version__} there, with the dask extra.") from error
    except KilledWorker as error:
        raise ClusterError("Several workers were killed while running one task. They may need more memory.") from error
    except (CancelledError, OSError) as error:
        raise ClusterError(f"Lost the connection to the scheduler ({error}). Repeat the command to resume.") from error

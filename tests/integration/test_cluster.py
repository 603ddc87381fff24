"""Predictions and studies on a real Dask cluster, and scenes on HTTP and S3 servers."""

import itertools
import operator
import os
import subprocess
import time
from contextlib import contextmanager

import boto3
import numpy as np
import pytest
from distributed import Client

import gmb
from gmb.cluster import open_cluster
from gmb.errors import ClusterError
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.inference.distributed import partition_blocks
from gmb.progress import ignore_progress
from tests.support import servers
from tests.support.commands import GMB_COMMAND
from tests.support.factories import (
    TINY_TRAINING_OPTIONS,
    make_image,
    make_offset_profile,
    read_raster,
    wait_until,
    write_raster,
)
from tests.support.local_cluster import start_local_cluster


@pytest.fixture(scope="module")
def bucket():
    with servers.serve_s3() as port, pytest.MonkeyPatch.context() as patch:
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
        endpoint = {"AWS_S3_ENDPOINT": f"127.0.0.1:{port}", "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE"}
        for name, value in (keys | endpoint).items():
            patch.setenv(name, value)
        yield boto3.resource("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="orthos")


@pytest.fixture(scope="module")
def cluster(bucket):
    """Two workers, which inherit the environment variables of the S3 server."""
    with start_local_cluster() as local_cluster:
        local_cluster.add_worker()
        local_cluster.add_worker()
        yield local_cluster


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Two files that span eight blocks, and their prediction by a single process."""
    directory = tmp_path_factory.mktemp("wide")
    pixels = make_image(64, 8 * 2048)
    for left in (0, 8192):
        write_raster(
            directory / "tiles" / f"{left}.tif",
            pixels[:, :, left : left + 8192],
            tiled=True,
            **make_offset_profile(left=left),
        )
    return directory / "tiles", gmb.predict(directory / "tiles", directory / "map.tif")


def list_saved_blocks(directory):
    return list(directory.glob(".gmb-parts-*/*/[0-9]*.tif"))


@contextmanager
def block_workers(cluster, directory, free_task_count, worker_pid=None):
    """Make each worker, or the one with `worker_pid`, block on a file after `free_task_count` prediction tasks.

    Yields the path of a file that a worker creates when it blocks.
    """
    release_path = directory / "release"
    blocked_path = directory / "blocked"

    def patch_worker():
        from gmb.inference import distributed

        predict_blocks = distributed.predict_blocks_on_worker
        task_indices = itertools.count()

        def predict_when_released(*arguments):
            if next(task_indices) >= free_task_count:
                blocked_path.touch()
                while not release_path.exists():
                    time.sleep(0.02)
                distributed.predict_blocks_on_worker = predict_blocks
            return predict_blocks(*arguments)

        if worker_pid in (None, os.getpid()):
            distributed.predict_blocks_on_worker = predict_when_released

    with Client(cluster.scheduler_url, set_as_default=False) as client:
        client.run(patch_worker)
    try:
        yield blocked_path
    finally:
        release_path.touch()


@pytest.mark.slow
def test_cluster_matches_single_process_for_disk_http_and_s3(cli, cluster, scene, bucket, tmp_path):
    tiles, expected = scene
    for path in tiles.iterdir():
        bucket.upload_file(path, f"2021/{path.name}")
    with servers.serve_http(tiles) as port:
        signed_urls = [f"http://127.0.0.1:{port}/{left}.tif?key=SECRET" for left in (0, 8192)]
        for sources in ([tiles], signed_urls, ["s3://orthos/2021/"]):
            cli("predict", *sources, "-o", tmp_path / "map.tif", "--overwrite", "--scheduler", cluster.scheduler_url)
            np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), read_raster(expected.path))
            assert type(expected).from_file(tmp_path / "map.tif").metadata == expected.metadata
        missing_url = signed_urls[0].replace("0.tif", "9.tif")
        assert "SECRET" not in cli("predict", missing_url, "-o", tmp_path / "b.tif", fails=["9.tif", "404"]).err
    cli("predict", "s3://orthos/2020/", "-o", tmp_path / "b.tif", fails="s3://orthos/2020/")


@pytest.mark.parametrize("count", [1, 4, 7, 500])
def test_partitions_are_disjoint_and_balanced(count):
    blocks = PixelBounds(0, 0, 20480, 12800).split_into_blocks(1024, 2048)
    groups = partition_blocks(blocks, count)
    assert sorted(block for group in groups for block in group) == blocks
    areas = [sum(np.prod(block.shape) for block in group) for group in groups]
    assert len(groups) == min(count, len(blocks))
    assert max(areas) - min(areas) <= 2 * 1024 * 2048


@pytest.mark.slow
def test_fingerprint_changes_when_remote_file_is_replaced(tmp_path):
    with servers.serve_http(tmp_path) as port:
        fingerprints = []
        for pixels in (make_image(), make_image(), make_image()[:, ::-1]):
            write_raster(tmp_path / "a.tif", pixels)
            with Scene(f"http://127.0.0.1:{port}/a.tif") as opened_scene:
                fingerprints.append(opened_scene.fingerprint)
    assert fingerprints[0] == fingerprints[1]
    assert fingerprints[1] != fingerprints[2]


@pytest.mark.slow
def test_prediction_resumes_after_client_sigkill(cluster, scene, tmp_path):
    tiles, expected = scene
    output = tmp_path / "map.tif"
    command = [*GMB_COMMAND, "predict", tiles, "-o", output, "--scheduler", cluster.scheduler_url]
    saved_count = 4  # two workers complete one task of two blocks each
    with block_workers(cluster, tmp_path, free_task_count=1), subprocess.Popen(command) as client:
        try:
            wait_until(lambda: len(list_saved_blocks(tmp_path)) >= saved_count)
        finally:
            client.kill()
    assert len(list_saved_blocks(tmp_path)) == saved_count
    completed_pixel_counts = []

    def record_progress(stage, done, total):
        if total:
            completed_pixel_counts.append(done)

    gmb.predict(tiles, output, scheduler=cluster.scheduler_url, progress=record_progress)
    assert completed_pixel_counts[0] == saved_count * 64 * 2048
    np.testing.assert_array_equal(read_raster(output), read_raster(expected.path))


@pytest.mark.slow
def test_prediction_completes_after_worker_sigkill(cluster, scene, tmp_path):
    tiles, expected = scene
    worker = cluster.add_worker()
    with block_workers(cluster, tmp_path, free_task_count=0, worker_pid=worker.pid) as blocked_path:

        def kill_blocked_worker(stage, done, total):
            if done:
                wait_until(blocked_path.exists)
                worker.kill()

        gmb.predict(tiles, tmp_path / "map.tif", scheduler=cluster.scheduler_url, progress=kill_blocked_worker)
    assert worker.poll() is not None
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), read_raster(expected.path))


@pytest.mark.slow
def test_pending_tasks_are_bounded_and_plugin_is_removed(cluster):
    with Client(cluster.scheduler_url, set_as_default=False) as observer:
        original_plugins = observer.run(lambda dask_worker: set(dask_worker.plugins))
        original_task_count = observer.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        with open_cluster(cluster.scheduler_url, ignore_progress) as connection:
            results = connection.map_unordered(operator.add, range(20), lambda thread_count: 2)
            first_result = next(results)
            task_count = observer.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
            assert task_count - original_task_count <= 2 * len(original_plugins)
            assert sorted([first_result, *results]) == list(range(1, 21))  # each worker adds its one thread
        assert observer.run(lambda dask_worker: set(dask_worker.plugins)) == original_plugins


@pytest.mark.parametrize(
    "url", [pytest.param("tcp://127.0.0.1:{}", marks=pytest.mark.slow), "127.0.0.1:port", "ftp://127.0.0.1:{}"]
)
def test_error_names_invalid_scheduler_url(cli, tmp_path, url):
    scene = write_raster(tmp_path / "a.tif", make_image())
    url = url.format(servers.find_free_port())
    cli("predict", scene, "-o", tmp_path / "map.tif", "--scheduler", url, fails=["No Dask scheduler", url])
    assert list(tmp_path.iterdir()) == [scene]


@pytest.mark.slow
def test_errors_name_version_mismatch_and_lost_scheduler(monkeypatch):
    with start_local_cluster() as cluster:
        cluster.add_worker()
        with monkeypatch.context() as patch:
            patch.setattr(gmb, "__version__", "0.0.1")
            with (
                open_cluster(cluster.scheduler_url, ignore_progress) as connection,
                pytest.raises(ClusterError, match=r"worker at tcp://127.0.0.1.*the client has 0\.0\.1"),
            ):
                connection.run_on_workers(operator.add, 1)
        with open_cluster(cluster.scheduler_url, ignore_progress) as connection:
            results = connection.map_unordered(operator.add, range(20), lambda thread_count: 1)
            next(results)
            cluster.scheduler_process.kill()
            with pytest.raises(ClusterError, match="Lost the connection to the scheduler"):
                list(results)


@pytest.mark.slow
def test_error_names_worker_and_its_missing_package_or_file(cli, scene, tmp_path):
    (tmp_path / "gmb.py").write_text("raise ModuleNotFoundError(\"No module named 'gmb'\")")
    with start_local_cluster() as isolated_cluster:
        command = ["predict", "-o", tmp_path / "map.tif", "--scheduler", isolated_cluster.scheduler_url]
        worker = isolated_cluster.add_worker(PYTHONPATH=str(tmp_path))
        cli(*command, scene[0], fails=["worker at tcp://127.0.0.1", "No module named 'gmb'"])
        worker.kill()
        isolated_cluster.add_worker()
        # Each process has a /dev/fd of its own, as each machine has a disk.
        with write_raster(tmp_path / "a.tif", make_image()).open("rb") as file:
            descriptor = os.dup2(file.fileno(), 200)
            cli(*command, f"/dev/fd/{descriptor}", fails=["worker at tcp://127.0.0.1", "There is no file /dev/fd/200"])
            os.close(descriptor)


@pytest.mark.slow
def test_distributed_study_matches_local_study(cli, cluster, dataset, tmp_path):
    command = [
        "ablate",
        dataset,
        "--grid=slots=64,8",
        "--seeds=2",
        "--steps=3",
        "--set=threads=1",
        *TINY_TRAINING_OPTIONS,
    ]
    distributed_output = cli(*command, "--out", tmp_path / "spread", "--scheduler", cluster.scheduler_url)
    assert distributed_output.out == cli(*command, "--out", tmp_path / "here").out
    assert (tmp_path / "spread/results.csv").read_bytes() == (tmp_path / "here/results.csv").read_bytes()
    with Client(cluster.scheduler_url) as client:
        assert list(client.run(lambda: "gmb.training.loop" in __import__("sys").modules).values()) == [True, True]

"""Build overviews in the background for scenes that are too large to display without one."""

from contextlib import suppress

from gmb.errors import SceneError
from gmb.geo.overview import needs_overview, open_overview
from gmb.geo.scene import Scene
from gmb.jobs.queue import Job
from gmb.storage.hashing import get_file_signature
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.integrity import is_intact
from gmb.workspace.workspace import Workspace

_MAX_OPEN_OVERVIEWS = 4


def ensure_overview(workspace: Workspace, entry: CatalogEntry, scene: Scene) -> Scene | Job | None:
    """Return the scene's overview, the job that builds it, or None if the scene needs no overview."""
    path = entry.directory / "overviews" / f"{scene.fingerprint}.tif"
    if is_intact(path):
        with suppress(SceneError):  # a corrupt overview is rebuilt
            return workspace.resources.get_or_create(
                "overview",
                get_file_signature(path),
                lambda: open_overview(path, has_ndvi=scene.has_ndvi),
                max_size=_MAX_OPEN_OVERVIEWS,
            )
    if not needs_overview(scene):
        return None
    if job := workspace.queue.find_unfinished_job(path):
        return job
    for outdated_path in path.parent.glob("*.tif"):
        with suppress(PermissionError):  # Windows, while it is open
            outdated_path.unlink()
    return workspace.queue.submit_job(
        "display", path, ["overview", *entry.source_paths, "-o", path, *scene.reader_config.to_cli_args()]
    )

"""In-memory and disk caches, and directory listing."""

import os

from gmb.storage.cache import ResourceCache
from gmb.storage.disk_cache import DiskCache
from gmb.storage.paths import list_files


def test_resource_cache_evicts_each_kind_separately():
    cache = ResourceCache()
    model = cache.get_or_create("model", 1, object, max_size=1)
    scene = cache.get_or_create("scene", 1, object, max_size=1)
    cache.get_or_create("scene", 2, object, max_size=1)
    assert cache.get_or_create("model", 1, object, max_size=1) is model
    assert cache.get_or_create("scene", 1, object, max_size=1) is not scene


def test_disk_cache_evicts_least_recently_used_entries_and_stale_temporary_files(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=20)
    for index, name in enumerate(["protected", "reused", "unused", ".draft-stale"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (index, index))
    (tmp_path / ".draft-in-progress").touch()
    cache.get_path("reused")
    cache.evict_entries(protected_path=tmp_path / "protected")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".draft-in-progress", "protected", "reused"]


def test_list_files_follows_links_and_skips_cycles_and_hidden_entries(tmp_path):
    root = tmp_path / "root"
    for name in ("root/a.tif", "root/.b.tif", "root/__MACOSX/c.tif", "outside/d.tif"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "cycle").symlink_to(root)
    assert list_files(root) == [root / "a.tif", root / "link/d.tif"]

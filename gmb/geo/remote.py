"""Paths of rasters on S3 or HTTP servers. GDAL fetches only the ranges that are read."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from gmb.errors import SceneError

GDAL_HTTP_OPTIONS = {
    "GDAL_HTTP_CONNECTTIMEOUT": 10,
    "GDAL_HTTP_LOW_SPEED_TIME": 30,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    "GDAL_HTTP_MAX_RETRY": 3,
    "GDAL_HTTP_RETRY_DELAY": 1,
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/",  # a file can be replaced while a worker runs
}


@dataclass(frozen=True)
class RemotePath:
    """An HTTP(S) or S3 URL. Its `str` and `repr` omit credentials."""

    url: str

    @staticmethod
    def is_url(source: object) -> bool:
        return isinstance(source, str) and re.match(r"(https?|s3)://", source) is not None

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __str__(self) -> str:
        return redact_url(self.url)

    def __fspath__(self) -> str:
        """Return the path in GDAL's virtual file system."""
        return self.url.replace("s3://", "/vsis3/", 1) if self.url.startswith("s3://") else f"/vsicurl/{self.url}"

    @property
    def name(self) -> str:
        return PurePosixPath(unquote(urlsplit(self.url).path)).name

    def list_files(self) -> list[RemotePath]:
        """List the files under this URL recursively. It must end in a slash."""
        from pyogrio import set_gdal_config_options, vsi_listtree

        set_gdal_config_options(GDAL_HTTP_OPTIONS)  # pyogrio bundles a separate GDAL
        try:
            names = vsi_listtree(self.__fspath__())
        except OSError:
            raise SceneError(f"{self} cannot be listed. Check the URL and your access to it.") from None
        return [RemotePath(self.url + name) for name in sorted(name.removeprefix(self.__fspath__()) for name in names)]


RasterPath = Path | RemotePath


def is_remote_name(name: str) -> bool:
    """Return whether GDAL reads the dataset `name` from a server."""
    return re.search(r"/vsi(curl|s3|gs|az)|^https?://", name) is not None


def redact_url(text: str) -> str:
    """Remove user info and query strings, which can contain credentials, from the URLs in `text`."""
    text = re.sub(r"(?<=:/)(/?)[^/?\s]*@", r"\1", text)
    return re.sub(r"(?<=\S)\?\S+", "", text)  # GDAL also prints the file name and the query without the host

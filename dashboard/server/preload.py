"""Import slow modules in the background, so that pages need not wait for them."""

import threading
import time
from importlib import import_module

_STARTUP_MODULES = ("folium.plugins", "gmb.inference.backends.openvino_runtime", "gmb.workspace.run_service")
_DEFERRED_MODULES = ("gmb.workspace.area_service", "torch", "gmb.models.loading")
_DEFERRED_IMPORT_DELAY_SECONDS = 4
"""Time for the browser to fetch the first page's tiles, which the imports would slow down."""

first_page_rendered = threading.Event()


def preload_modules() -> None:
    """Import the first page's modules now, and the other pages' modules after `first_page_rendered` is set."""
    for module_name in _STARTUP_MODULES:
        import_module(module_name)
    first_page_rendered.wait()
    time.sleep(_DEFERRED_IMPORT_DELAY_SECONDS)
    for module_name in _DEFERRED_MODULES:
        import_module(module_name)

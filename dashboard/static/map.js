// The browser side of dashboard/components/map_viewer.py. Input goes directly to Streamlit, bypassing streamlit-folium's 250 ms debounce.
window.gmb = (() => {
  const OUTLINE_STYLE = { color: "#fff", weight: 2, interactive: false };
  let tool, nativeZoom, highlight, markers, baseMap, notice, pendingPolygon;
  let pendingInput; // the shape of a click or a box that the server has not answered yet
  let focusKey, focusBounds;
  let hasUserView = false;
  let hasStyles = false;
  let isAwaitingUpdate = true;
  let isFitting = false;

  // Only the user's own moves are stored. A view that was fitted to one page's frame would not suit another page.
  function moveWithoutStoring(move) {
    isFitting = true;
    move();
    isFitting = false;
  }

  // data-ready is "true" when the map has its final size, and shows the server's response to the latest input.
  function updateReadyAttribute(map) {
    map.getContainer().dataset.ready = hasStyles && !isAwaitingUpdate;
  }

  function waitForStyleSheets() {
    const pendingLinks = [...document.querySelectorAll("link[rel=stylesheet]")].filter((link) => !link.sheet);
    return Promise.all(pendingLinks.map((link) => new Promise((resolve) => link.addEventListener("load", resolve))));
  }

  function initializeMap(map, scene) {
    nativeZoom = scene.zoom + 1; // Leaflet's zoom levels assume 256-pixel tiles, and the server's have 512
    addPanes(map);
    map.attributionControl.setPrefix("Leaflet");
    if (scene.hasScale) L.control.scale({ imperial: false }).addTo(map);
    map.setMaxZoom(nativeZoom + 3);
    const bounds = L.latLngBounds(scene.corners);
    const fitScene = () => map.fitBounds(bounds, { animate: false });

    const storageKey = `gmb view ${scene.key}`;
    const storedView = JSON.parse(localStorage.getItem(storageKey));
    if (storedView && bounds.pad(1).contains(storedView.centre)) map.setView(storedView.centre, storedView.zoom, { animate: false });
    else fitScene();
    map.on("moveend", () => {
      if (!isFitting) localStorage.setItem(storageKey, JSON.stringify({ centre: map.getCenter(), zoom: map.getZoom() }));
    });
    hasUserView = Boolean(storedView);
    const keepUserView = () => {
      hasUserView = true;
      focusBounds = null;
    };
    for (const type of ["pointerdown", "wheel"]) addEventListener(type, keepUserView, { capture: true });

    // The style sheets load after the map is created, and they set its size.
    const refit = () => {
      map.invalidateSize({ animate: false });
      map.setMinZoom(0).setMinZoom(Math.max(1, Math.floor(map.getBoundsZoom(bounds)) - 2));
      if (focusBounds) map.fitBounds(focusBounds, { animate: false });
      else if (!hasUserView) fitScene();
    };
    new ResizeObserver(() => moveWithoutStoring(refit)).observe(map.getContainer());
    waitForStyleSheets().then(() => {
      moveWithoutStoring(refit);
      hasStyles = true;
      updateReadyAttribute(map);
    });

    addFitButton(map, () => {
      moveWithoutStoring(fitScene);
      localStorage.removeItem(storageKey);
    });
    addInputListeners(map);
  }

  function addPanes(map) {
    map.tileLayers = new Map();
    for (const [name, zIndex] of Object.entries({ image: 250, results: 300, other: 300 })) map.createPane(name).style.zIndex = zIndex;
  }

  function addFitButton(map, onClick) {
    const button = L.DomUtil.create("a", "", map.zoomControl.getContainer());
    Object.assign(button, { href: "#", title: "Show the whole scene", role: "button", textContent: "□" });
    L.DomEvent.disableClickPropagation(button).on(button, "click", (event) => {
      event.preventDefault();
      onClick();
    });
  }

  function sendPoints(map, points) {
    isAwaitingUpdate = true;
    updateReadyAttribute(map);
    Streamlit.setComponentValue({ points: points.map((point) => [point.lat, point.lng]), time: Date.now() });
  }

  function showPendingInput(map, shape) {
    pendingInput?.remove();
    pendingInput = shape.addTo(map);
    return shape;
  }

  function addInputListeners(map) {
    const pendingStyle = { ...OUTLINE_STYLE, className: "gmb-pending" };
    map.on("click", ({ latlng, containerPoint }) => {
      if (tool === "click") {
        showPendingInput(map, L.circleMarker(latlng, { ...pendingStyle, radius: 12 }));
        sendPoints(map, [latlng]);
      } else if (tool === "shape") {
        addVertex(map, latlng, containerPoint);
      }
    });
    addEventListener("keydown", ({ key }) => {
      if (key === "Escape") discardPolygon();
    });
    map.getContainer().addEventListener("pointerdown", (downEvent) => {
      if (tool !== "box" || downEvent.button !== 0 || downEvent.target.closest(".leaflet-control")) return;
      const start = map.mouseEventToLatLng(downEvent);
      const box = showPendingInput(map, L.rectangle([start, start], pendingStyle));
      const resizeBox = (event) => box.setBounds([start, map.mouseEventToLatLng(event)]);
      const finishBox = (upEvent) => {
        removeEventListener("pointermove", resizeBox);
        resizeBox(upEvent);
        if (Math.abs(upEvent.x - downEvent.x) > 4 && Math.abs(upEvent.y - downEvent.y) > 4) sendPoints(map, box.getLatLngs()[0]);
        else box.remove();
      };
      map.getContainer().setPointerCapture(downEvent.pointerId);
      addEventListener("pointermove", resizeBox);
      addEventListener("pointerup", finishBox, { once: true });
    });
  }

  // A click on the first or the last vertex closes the polygon.
  function addVertex(map, position, containerPoint) {
    const line = pendingPolygon?.getLayers()[0] ?? L.polyline([], OUTLINE_STYLE);
    const vertices = line.getLatLngs();
    pendingPolygon ??= L.layerGroup([line]).addTo(map);
    const isClicked = (vertex) => vertex && map.latLngToContainerPoint(vertex).distanceTo(containerPoint) < 9;
    if (![vertices[0], vertices.at(-1)].some(isClicked)) {
      line.addLatLng(position);
      pendingPolygon.addLayer(createMarker({ position, color: "#d55e00" }));
    } else if (vertices.length > 2) {
      sendPoints(map, vertices);
      discardPolygon();
    }
  }

  function discardPolygon() {
    pendingPolygon?.remove();
    pendingPolygon = null;
  }

  function updateMap(map, view) {
    setTool(map, view.tool);
    setTileLayers(map, gmb.updateSplitView(map, view), view.opacity);
    if (view.focusCorners && focusKey !== String(view.focusCorners)) {
      focusBounds = L.latLngBounds(view.focusCorners).pad(0.1);
      moveWithoutStoring(() => map.fitBounds(focusBounds, { animate: false }));
    }
    focusKey = String(view.focusCorners);
    pendingInput?.remove();
    highlight?.remove();
    highlight = view.highlightCorners ? L.polygon(view.highlightCorners, { ...OUTLINE_STYLE, weight: 1.5, fill: false }).addTo(map) : null;
    markers?.remove();
    markers = L.layerGroup(view.markers.map(createMarker)).addTo(map);
    if (view.baseMapUrl) {
      baseMap ??= L.tileLayer(view.baseMapUrl, { maxNativeZoom: 19, maxZoom: 30, attribution: "© OpenStreetMap contributors" }).addTo(map);
    } else {
      baseMap?.remove();
      baseMap = null;
    }
    isAwaitingUpdate = false;
    updateReadyAttribute(map);
  }

  function setTool(map, name) {
    tool = name;
    if (tool !== "shape") discardPolygon();
    map.doubleClickZoom[tool === "shape" ? "disable" : "enable"]();
    map.dragging[tool === "box" ? "disable" : "enable"]();
    map.getContainer().dataset.tool = tool ?? "";
  }

  function createMarker({ position, color }) {
    const style = color ? { radius: 5, fillColor: color, fillOpacity: 1, className: "gmb-pin" } : { radius: 14, fill: false, weight: 3, className: "gmb-hint" };
    return L.circleMarker(position, { ...OUTLINE_STYLE, ...style });
  }

  // Layers that the map already has are kept, so that their tiles do not flicker.
  function setTileLayers(map, layers, opacity) {
    for (const pane of ["results", "other"]) map.getPane(pane).style.opacity = opacity;
    const requestedLayers = new Map(layers.map((layer) => [layer.pane + layer.url, layer]));
    for (const [key, layer] of map.tileLayers) {
      if (requestedLayers.has(key)) continue;
      layer.remove();
      map.tileLayers.delete(key);
    }
    for (const [key, layer] of requestedLayers) if (!map.tileLayers.has(key)) map.tileLayers.set(key, addTileLayer(map, layer));
  }

  function addTileLayer(map, { url, corners, pane, zoom }) {
    const options = { pane, tileSize: 512, zoomOffset: -1, maxNativeZoom: Math.max(nativeZoom, zoom + 1), maxZoom: 30, noWrap: true };
    const layer = L.tileLayer(url, { ...options, bounds: L.latLngBounds(corners), updateWhenZooming: false });
    return layer.once("tileerror", ({ tile }) => showTileError(map, tile.src)).addTo(map);
  }

  async function showTileError(map, url) {
    const response = await fetch(url);
    if (response.status !== 422) return;
    notice ??= L.DomUtil.create("div", "gmb-notice", map.getContainer());
    notice.textContent = await response.text();
  }

  return { initializeMap, updateMap, setTileLayers, addPanes };
})();

// Show two sets of layers over one scene: in two synchronized maps, or on either side of a swipe handle.
gmb.updateSplitView = (() => {
  let secondMap, handle, titles;
  let splitFraction = 0.5;

  function createSecondMap(firstMap) {
    const container = L.DomUtil.create("div", "gmb-twin", document.body);
    const map = L.map(container, { ...firstMap.options, zoomControl: false, attributionControl: false });
    gmb.addPanes(map);
    map.setView(firstMap.getCenter(), firstMap.getZoom()).on("click", (event) => firstMap.fire("click", event));
    let isSynchronizing = false;
    const synchronize = (source, target) =>
      source.on("move", () => {
        if (isSynchronizing) return;
        isSynchronizing = true;
        target.setView(source.getCenter(), source.getZoom(), { animate: false });
        isSynchronizing = false;
      });
    synchronize(firstMap, map);
    synchronize(map, firstMap);
    new ResizeObserver(() => {
      isSynchronizing = true;
      map.invalidateSize({ animate: false }).setView(firstMap.getCenter(), firstMap.getZoom(), { animate: false });
      isSynchronizing = false;
    }).observe(container);
    return map;
  }

  function createHandle(map) {
    const element = L.DomUtil.create("div", "gmb-handle", document.body); // outside the map, which would treat a drag as a click
    element.onpointerdown = (event) => element.setPointerCapture(event.pointerId);
    element.onpointermove = (event) => {
      if (!element.hasPointerCapture(event.pointerId)) return;
      splitFraction = Math.min(Math.max(event.x / innerWidth, 0.02), 0.98);
      clipPanes(map);
    };
    map.on("move resize", () => clipPanes(map));
    return element;
  }

  function clipPanes(map) {
    const isSwipeMode = document.body.dataset.twin === "swipe";
    const { x } = map.containerPointToLayerPoint([splitFraction * map.getSize().x, 0]);
    const getClipPath = (edgeX) => `polygon(${edgeX}px -1e6px, ${x}px -1e6px, ${x}px 1e6px, ${edgeX}px 1e6px)`;
    map.getPane("results").style.clipPath = isSwipeMode ? getClipPath(-1e6) : "";
    map.getPane("other").style.clipPath = isSwipeMode ? getClipPath(1e6) : "";
    handle.style.left = `${100 * splitFraction}%`;
  }

  // Returns the layers of the first map.
  return (map, { layers, splitView, opacity }) => {
    let mode = "";
    if (splitView) mode = splitView.isSwipeMode ? "swipe" : "beside";
    document.body.dataset.twin = mode;
    if (!mode && !handle) return layers;
    handle ??= createHandle(map);
    titles ??= [0, 1].map(() => L.DomUtil.create("div", "gmb-title", document.body));
    for (const [index, title] of titles.entries()) title.textContent = splitView?.titles[index] ?? "";
    clipPanes(map);
    if (mode === "beside") {
      secondMap ??= createSecondMap(map);
      gmb.setTileLayers(secondMap, [layers[0], ...splitView.layers], opacity);
    }
    return mode === "swipe" ? [...layers, ...splitView.layers] : layers;
  };
})();

// Plotly.react keeps the user's zoom through an update, which st.plotly_chart does not.
export default function ({ parentElement, data, setTriggerValue }) {
  window.gmbPlotly ??= new Promise((onload) => {
    document.head.append(Object.assign(document.createElement("script"), { src: "/gmb/static/vendor/plotly.js", onload }));
  });
  const plot = parentElement.querySelector(".gmb-chart");
  plot.style.height = `${data.height}px`;
  plot.latestData = data;
  const draw = () => {
    // Redrawing during a drag would cancel the drag.
    if (document.querySelector(".dragcover")) return void setTimeout(draw, 200);
    const { traces, layout } = JSON.parse(plot.latestData.figure);
    const { color, backgroundColor } = getComputedStyle(document.querySelector(".stApp"));
    Object.assign(layout, { paper_bgcolor: backgroundColor, plot_bgcolor: backgroundColor, font: { family: "Source Sans, sans-serif", color } });
    const toImageButtonOptions = { filename: plot.latestData.filename, scale: 3 };
    const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
    Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false, modeBarButtons, toImageButtonOptions });
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", ({ points: [{ customdata }] }) => customdata === undefined || setTriggerValue("picked", customdata));
  };
  window.gmbPlotly.then(() => setTimeout(draw)); // one task per chart, so that the first appears before the last is drawn
}

// A uPlot chart that follows its element's width and the page's colours.

import { uPlot, useEffect, useRef, useState } from "../libraries.js";

const DARK = matchMedia("(prefers-color-scheme: dark)");

/** Gives the ref for the chart's element. `options` takes the number of lines, and `data` begins with the x values. */
export function useChart(options, lineCount, data, [min, max]) {
  const [holder, chart] = [useRef(), useRef()];
  const isDark = useIsDark();

  useEffect(() => {
    chart.current = new uPlot(options(lineCount), data.map(() => []), holder.current);
    const observer = new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width) chart.current.setSize({ width: contentRect.width, height: chart.current.height });
    });
    observer.observe(holder.current);
    return () => {
      observer.disconnect();
      chart.current.destroy();
    };
  }, [lineCount, isDark]);

  useEffect(() => {
    chart.current.setData(data, false);
    chart.current.setScale("x", { min, max });
  }, [data, isDark]);

  return holder;
}

export function chartStyle() {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  return { colour, axis: { stroke: colour("quiet"), font: `11px ${style.fontFamily}`, ticks: { show: false }, gap: 4 } };
}

// A canvas does not follow the style sheet.
function useIsDark() {
  const [isDark, setIsDark] = useState(DARK.matches);
  useEffect(() => {
    const follow = () => setIsDark(DARK.matches);
    DARK.addEventListener("change", follow);
    return () => DARK.removeEventListener("change", follow);
  }, []);
  return isDark;
}

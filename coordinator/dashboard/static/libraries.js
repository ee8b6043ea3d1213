// The vendored libraries are classic scripts, since their modules would need an inline import map.
// Whatever goes into an `html` template's ${} becomes text or an attribute, and is never parsed as markup.

export const html = htm.bind(preact.h);
export const { h, render } = preact;
export const { useEffect, useLayoutEffect, useMemo, useRef, useState } = preactHooks;
export const { markdownit, uPlot } = window;

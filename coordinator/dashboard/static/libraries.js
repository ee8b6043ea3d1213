// The vendored libraries are classic scripts, since their modules would need an inline import map.
// Whatever goes into an `html` template's ${} becomes text or an attribute, and is never parsed as markup.

export const html = htm.bind(preact.h);
export const { render } = preact;
export const { useEffect, useLayoutEffect, useRef, useState } = preactHooks;
export const { uPlot } = window;

// A model's Markdown. The parser's tokens become elements from a fixed list, so no text is ever read as HTML.

import { h, html, markdownit, useMemo } from "./libraries.js";
import { CopyButton } from "./widgets.js";

const PARSER = markdownit({ html: false });
const PLAIN_TAGS = new Set(["p", "blockquote", "ul", "li", "em", "strong", "s", "thead", "tbody", "tr"]);
const MOST_DEPTH = 40; // the parser does not limit nested emphasis, and rendering recurses

export function Markdown({ text }) {
  return useMemo(() => elements(PARSER.parse(text, {})), [text]);
}

/** The tokens are a flat list, in which `nesting` opens and closes elements. */
function elements(tokens) {
  const open = [{ children: [] }];
  let depth = 0;
  for (const token of tokens) {
    if (token.nesting === 0) {
      open.at(-1).children.push(leaf(token));
    } else if (token.nesting > 0) {
      if (++depth <= MOST_DEPTH) open.push({ token, children: [] });
    } else if (depth-- <= MOST_DEPTH) {
      const closed = open.pop();
      open.at(-1).children.push(container(closed.token, closed.children));
    }
  }
  return open[0].children;
}

function container(token, children) {
  const { tag } = token;
  if (token.hidden) return children; // a paragraph of a tight list
  if (PLAIN_TAGS.has(tag)) return h(tag, null, children);
  if (tag === "a") return link(token.attrGet("href"), children);
  if (tag === "ol") return h(tag, { start: token.attrGet("start") ?? 1 }, children);
  if (tag === "th" || tag === "td") return h(tag, { class: /right|center/.exec(token.attrGet("style"))?.[0] }, children);
  if (tag === "table") return html`<div class="scrolls" tabindex="0"><table>${children}</table></div>`;
  return /^h\d$/.test(tag) ? html`<h3 class=${tag}>${children}</h3>` : children;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return elements(token.children);
    case "code_inline":
      return html`<code>${token.content}</code>`;
    case "fence":
    case "code_block":
      return html`<${CodeBlock} language=${token.info.trim().split(/\s/)[0]} code=${token.content.replace(/\n$/, "")} />`;
    case "softbreak":
    case "hardbreak":
      return html`<br />`;
    case "hr":
      return html`<hr />`;
    case "image": // never fetched: its address could carry the conversation away
      return link(token.attrGet("src"), `[image${token.content && `: ${token.content}`}]`);
    default:
      return token.content;
  }
}

function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return children;
  return html`<a href=${address} title=${address} target="_blank" rel="noopener noreferrer">${children}</a>`;
}

function CodeBlock({ language, code }) {
  return html`<div class="code-block">
    <header><span>${language}</span><${CopyButton} text=${code} subject="code" /></header>
    <pre tabindex="0" dir="ltr"><code>${code}</code></pre>
  </div>`;
}

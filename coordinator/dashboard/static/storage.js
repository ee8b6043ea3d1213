// What outlives a reload. It is kept for this tab only, and a browser that forbids storage keeps nothing.

function inStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

export const recallText = (name) => inStorage((storage) => storage.getItem(`layerline-${name}`));
export const keepText = (name, text) => inStorage((storage) => storage.setItem(`layerline-${name}`, text));
export const recall = (name) => inStorage(() => JSON.parse(recallText(name)));
export const keep = (name, value) => keepText(name, JSON.stringify(value));
export const forgetAll = () => inStorage((storage) => storage.clear());

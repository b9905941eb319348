// The gateway's data routes. The key is kept for this tab alone, and travels only in a header.

const PATIENCE_MS = 20_000;
const KEY = "toolway.key";

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
    this.needsKey = status === 401 || status === 403;
  }
}

/** A function that asks a route. A request that a newer one overtook gives null, so an old answer never wins. */
export function latest() {
  let running;
  return async (route, query) => {
    running?.abort();
    const mine = (running = new AbortController());
    try {
      return await request(route, query, AbortSignal.any([mine.signal, AbortSignal.timeout(PATIENCE_MS)]));
    } catch (error) {
      if (mine.signal.aborted) return null;
      throw error instanceof Refusal ? error : new Error("The gateway does not answer.");
    }
  };
}

export function post(route, data) {
  const body = new Blob([JSON.stringify(data)], { type: "application/json" });
  return request(route, {}, AbortSignal.timeout(PATIENCE_MS), { method: "POST", body });
}

async function request(route, query, signal, options = {}) {
  const headers = key.get() ? { Authorization: `Bearer ${asHeader(key.get())}` } : {};
  const response = await fetch(`console/api/${route}?${new URLSearchParams(query)}`, { ...options, headers, signal });
  const body = await response.json();
  if (!response.ok) throw new Refusal(body.error.message, response.status);
  return body;
}

/** A header takes bytes, so anything beyond ASCII goes as UTF-8. */
function asHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

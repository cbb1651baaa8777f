// Calls the service. The API key stays in this tab, and is sent only in a header.

const KEY = "forkgym-key";

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export function query(values) {
  return new URLSearchParams(
    Object.entries(values).filter(([, value]) => value != null && value !== ""),
  );
}

/** Throw an `ApiError`, whose status is 0 if no whole reply came. */
async function call(path, { key, ...options }) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  if (key) headers["Idempotency-Key"] = key;
  let reply;
  try {
    // Paths are relative, so the page works behind a proxy.
    reply = await fetch(path, { ...options, headers });
    if (reply.ok) return await reply.json();
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ApiError("The service does not answer. Check that it is running.", 0);
  }
  const error = (await reply.json().catch(() => null))?.error;
  if (reply.status === 401) dispatchEvent(new Event("keyneeded"));
  throw new ApiError(
    error?.message ?? `The service answered ${reply.status}.`,
    reply.status,
    error?.code,
  );
}

export const get = (path, values = {}, signal) => call(`${path}?${query(values)}`, { signal });

export const post = (path, body = {}, options = {}) =>
  call(path, {
    method: "POST",
    body: typeof body === "string" ? body : JSON.stringify(body),
    ...options,
  });

const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const RETRY_MILLISECONDS = [200, 800];

/** Whether a request may have run although it failed. A proxy answers 502 to 504, with no code. */
export const isLost = ({ status, code }) => status === 0 || (status >= 500 && !code);

/** Post a request, and if its reply is lost, ask for that reply again. It runs at most once. */
export async function postWithRetries(path, body = {}) {
  const key = newKey();
  for (const pause of RETRY_MILLISECONDS) {
    try {
      return await post(path, body, { key });
    } catch (error) {
      if (!isLost(error)) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
  return post(path, body, { key });
}

const unansweredKeys = new Map();

/**
 * Post a request that creates something. Until it succeeds, a repeat carries the same idempotency
 * key, and so gets whatever a request with a lost reply has already created.
 */
export async function postOnce(path, body = {}) {
  const request = JSON.stringify([path, body]);
  if (!unansweredKeys.has(request)) unansweredKeys.set(request, newKey());
  const reply = await post(path, body, { key: unansweredKeys.get(request) });
  unansweredKeys.delete(request);
  return reply;
}

/** Call `refresh` until it returns false. A slow one is called less often, to spare the service. */
export async function poll(signal, refresh, showError) {
  for (let pause = 1000; ;) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (signal.aborted) return;
    if (document.hidden) continue;
    const began = performance.now();
    try {
      const more = await refresh();
      showError(null);
      if (more === false) return;
    } catch (error) {
      if (!signal.aborted) showError(error);
    }
    pause = Math.max(1000, 8 * (performance.now() - began));
  }
}

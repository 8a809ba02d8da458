// Calls to the hub's admin API. Addresses are relative, so a proxy may serve it under any path.

import { queryString } from "./route.js";

const PATIENCE_MILLISECONDS = 30_000;
let token = null;
let whenRejected = () => {};

export class HubError extends Error {
  /** `status` is 0 if there was no answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function useToken(secret, onRejected = () => {}) {
  token = secret;
  whenRejected = onRejected;
}

/** A tag for paths: path`/jobs/${id}` escapes the id. */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export function get(address, query) {
  return send("GET", address + queryString(query));
}

export async function send(method, address, body) {
  const rejected = whenRejected;
  let reply, text;
  try {
    reply = await fetch(`api/v1${address}`, {
      method,
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: body && JSON.stringify(body),
      cache: "no-store",
      redirect: "error",
      signal: AbortSignal.timeout(PATIENCE_MILLISECONDS),
    });
    text = await reply.text();
  } catch {
    throw new HubError(0, "The hub does not answer");
  }
  if (reply.status === 204) return null;
  if (reply.status === 401 && rejected === whenRejected) rejected();
  const record = parsed(text);
  if (reply.ok && record) return record;
  throw new HubError(
    reply.status,
    record?.message ?? `The hub's address answered with status ${reply.status}`,
  );
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null; // a proxy's own page
  }
}

/** Gives a job its id beforehand, so that a second click or a retry does not start another. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

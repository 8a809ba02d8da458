// Who is signed in. The token goes only into a header, and never into an address or a cookie.

import { get, HubError, useToken } from "./api.js";
import { remember, setting } from "./settings.js";

export const session = { identity: null, notice: null };
let whenChanged = () => {};

export function isAdmin() {
  return session.identity?.role === "admin";
}

export async function resumeSession(onChange) {
  whenChanged = onChange;
  addEventListener("storage", ({ key, newValue }) => {
    // Signing out in one tab signs out those that shared the token.
    if (session.identity && key === "blockhaul.token" && !newValue && !setting("token")) signOut();
  });
  if (!setting("token")) return whenChanged();
  try {
    await identify(setting("token"));
  } catch (error) {
    if (error.status === 401) return expire();
    session.notice = `${error.message}. Load this page again to retry.`;
  }
  whenChanged();
}

export async function signIn(token, lasting) {
  if (!/^[!-~]+$/.test(token)) throw new HubError(401, "not a token");
  await identify(token);
  remember("token", token, lasting);
  whenChanged();
}

async function identify(token) {
  useToken(token);
  Object.assign(session, { identity: await get("/whoami"), notice: null });
  useToken(token, expire);
}

function expire() {
  signOut("Your token was revoked or has expired. Sign in with another.");
}

export function signOut(notice = null) {
  Object.assign(session, { identity: null, notice });
  remember("token", null);
  useToken(null);
  whenChanged();
}

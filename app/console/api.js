// Calls to the service. Paths are relative, so the console also works under a proxy's prefix.

const TOKEN = "adframe-token";

export const session = {
  token: () => sessionStorage.getItem(TOKEN),
  start: (token) => sessionStorage.setItem(TOKEN, token),
  end: () => sessionStorage.removeItem(TOKEN),
};

export class Problem extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** JSON in which an integer past 2^53, such as an id, becomes its text where JavaScript would round it. */
export function parse(text) {
  return JSON.parse(text, (_, value, context) => {
    const rounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
    return rounded ? context.source : value;
  });
}

/** The answer, parsed if it is JSON. Throws a `Problem`. */
export async function call(method, path, body, { seconds } = {}) {
  let response, text;
  try {
    response = await fetch(path, {
      method,
      body: body && JSON.stringify(body),
      headers: { Authorization: `Bearer ${session.token()}`, "Content-Type": "application/json" },
      cache: "no-store",
      signal: seconds && AbortSignal.timeout(1000 * seconds),
    });
    text = await response.text();
  } catch {
    throw new Problem("The service did not answer.");
  }
  const answer = response.headers.get("Content-Type")?.includes("json") ? parse(text) : text;
  if (response.ok) return answer;
  throw new Problem(
    answer.detail ?? `The service answered ${response.status} ${response.statusText}.`,
    response.status,
  );
}

export const get = (path) => call("GET", path, undefined, { seconds: 15 });

// The TypeScript SDK, given nothing but a URL. It prints the page to open, and later a batch's answer.
//   node sdk-sign-in.mjs URL CALLS
import { once } from "node:events";
import { createServer } from "node:http";
import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, calls] = process.argv.slice(2);
const callback = createServer().listen(0, "127.0.0.1");
await once(callback, "listening");
const redirectUrl = `http://127.0.0.1:${callback.address().port}/callback`;
const saved = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript SDK", redirect_uris: [redirectUrl] },
  clientInformation: () => saved.client,
  saveClientInformation: (client) => void (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => void (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => void (saved.verifier = verifier),
  redirectToAuthorization: (page) => console.log(String(page)),
};
const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const newClient = () => new Client({ name: "test", version: "1" });

const first = newTransport();
await newClient().connect(first).catch((error) => {
  if (!(error instanceof UnauthorizedError)) throw error;
});
const [request, response] = await once(callback, "request");
response.end("Signed in.");
await first.finishAuth(new URL(request.url, redirectUrl).searchParams.get("code"));

saved.tokens.access_token = "spoilt"; // So that the client has to refresh as well.
const client = newClient();
await client.connect(newTransport());
const result = await client.callTool({ name: "execute_tools", arguments: { calls: JSON.parse(calls) } });
console.log(result.content[0].text);
await client.close();
process.exit();

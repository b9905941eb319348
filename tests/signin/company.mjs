// A real OpenID provider on loopback with one registered app, as a company runs it.
//   node company.mjs REDIRECT_URI
// It prints its issuer. Each line on its standard input removes that user, and it ends with that input.
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { Provider } = createRequire(new URL("../node/", import.meta.url))("oidc-provider");

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const users = new Set(["alice", "bob"]);

const provider = new Provider(issuer, {
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  cookies: { keys: ["only-for-tests"] },
  clients: [
    {
      client_id: "toolway",
      client_secret: "the-apps-secret",
      redirect_uris: [process.argv[2]],
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  claims: { email: ["email"], profile: ["preferred_username"] },
  rotateRefreshToken: true,
  findAccount: (_, sub) =>
    users.has(sub)
      ? { accountId: sub, claims: () => ({ sub, email: `${sub}@example.com`, preferred_username: sub }) }
      : undefined,
});
server.on("request", provider.callback());
console.log(`issuer ${issuer}`);
for await (const user of createInterface({ input: process.stdin })) {
  users.delete(user);
  console.log(`removed ${user}`);
}
process.exit();

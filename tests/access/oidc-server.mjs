// A real OpenID provider on loopback, with open registration and its development sign-in pages.
// It prints its issuer, and runs until its standard input closes.
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const { Provider } = createRequire(new URL("../node/", import.meta.url))("oidc-provider");

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });

const provider = new Provider(issuer, {
  jwks: { keys: [key] },
  cookies: { keys: ["only-for-tests"] },
  scopes: ["openid", "offline_access", "tools"],
  features: {
    registration: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: "tools", accessTokenFormat: "jwt" }),
    },
  },
  extraTokenClaims: (_, token) => ({ organisation: token.accountId === "alice" ? "acme" : "globex" }),
});
server.on("request", provider.callback());
console.log(`issuer ${issuer}`);
process.stdin.on("end", () => process.exit()).resume();

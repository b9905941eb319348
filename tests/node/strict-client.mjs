// Calls one tool and reads each list with the TypeScript SDK. Prints each length, or "rejected".
//   node strict-client.mjs URL TOOL
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, name] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));

const requests = {
  tools: () => client.listTools(),
  prompts: () => client.listPrompts(),
  resources: () => client.listResources(),
  content: () => client.callTool({ name }),
};
const seen = {};
for (const [key, request] of Object.entries(requests)) {
  seen[key] = await request().then((result) => result[key].length, () => "rejected");
}
console.log(JSON.stringify(seen));
await client.close();

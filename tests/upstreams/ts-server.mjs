// The official TypeScript SDK's server, with a table of sessions as in its examples: node ts-server.mjs PORT
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const require = createRequire(new URL("../node/", import.meta.url));
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const sessions = new Map();

async function newSession() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  const server = new McpServer({ name: "counter", version: "1" });
  let calls = 0;
  server.registerTool("tally", {}, () => ({ content: [{ type: "text", text: `call ${++calls}` }] }));
  await server.connect(transport);
  return transport;
}

// An unknown session meets a new transport, which refuses it in the SDK's own words.
createServer(async (request, response) => {
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await newSession());
  await transport.handleRequest(request, response);
}).listen(Number(process.argv[2]), "127.0.0.1");

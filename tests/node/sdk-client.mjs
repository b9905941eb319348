// Search, then run one batch, with the TypeScript SDK. Prints what it saw.
//   node sdk-client.mjs URL QUERY CALLS
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, query, calls] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" });
const progress = [];

async function call(name, args) {
  const onprogress = () => progress.push(performance.now());
  const result = await client.callTool({ name, arguments: args }, undefined, { onprogress });
  return JSON.parse(result.content[0].text);
}

await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const tools = (await client.listTools()).tools.map((tool) => tool.name);
const found = await call("search_tools", { query });
const ran = await call("execute_tools", { calls: JSON.parse(calls) });
const secondsEarly = progress.map((at) => (performance.now() - at) / 1000);
console.log(JSON.stringify({ tools, found, ran, secondsEarly }));
await client.close();

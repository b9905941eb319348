// Run one batch with the TypeScript SDK and its default timeout, and collect it as a model would.
//   node collecting-client.mjs URL CALLS
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(process.argv[2])));
const answers = [];
for (let calls = JSON.parse(process.argv[3]); calls; ) {
  const answer = JSON.parse((await client.callTool({ name: "execute_tools", arguments: { calls } })).content[0].text);
  answers.push(answer);
  calls = answer.error?.kind === "StillRunning" && [{ name: "gateway__read_result", arguments: { id: answer.resultId } }];
}
console.log(JSON.stringify(answers));
await client.close();

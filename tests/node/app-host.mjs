// A host for MCP Apps, on the official client and bridge. A test bundles it and runs it in a browser.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { AppBridge, PostMessageTransport, getToolUiResourceUri, isToolVisibilityAppOnly } from "@modelcontextprotocol/ext-apps/app-bridge";

window.showApp = async (url) => {
  const identity = { name: "test", version: "1" };
  const extensions = { "io.modelcontextprotocol/ui": { mimeTypes: ["text/html;profile=mcp-app"] } };
  const client = new Client(identity, { capabilities: { extensions } });
  await client.connect(new StreamableHTTPClientTransport(new URL(url)));
  const forModel = (await client.listTools()).tools.filter((tool) => !isToolVisibilityAppOnly(tool));
  const tool = forModel.find(getToolUiResourceUri);
  const result = await client.callTool({ name: tool.name, arguments: {} });
  const page = await client.readResource({ uri: getToolUiResourceUri(tool) });

  const frame = document.body.appendChild(document.createElement("iframe"));
  frame.sandbox = "allow-scripts";
  frame.style = "width: 600px; height: 600px";
  const bridge = new AppBridge(client, identity, { serverTools: {} });
  bridge.oninitialized = () => bridge.sendToolInput({ arguments: {} }).then(() => bridge.sendToolResult(result));
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.srcdoc = page.contents[0].text;
  return { forModel: forModel.map((each) => each.name), text: result.content[0].text };
};

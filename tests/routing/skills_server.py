"""A server with two skills, on the official Python SDK.   python skills_server.py SHOP"""

import sys

from mcp.extensions.skills.server import SkillDefinition, Skills
from mcp.server.mcpserver import MCPServer

refunds = SkillDefinition(
    name="refunds",
    description="Refund a customer's order, and write the credit note.",
    instructions=f"Follow references/policy.md of {sys.argv[1]}. It links to skill://refunds/logo.png.",
    files={"references/policy.md": "Thirty days.\r\nCafé orders: never.\n", "logo.png": bytes(range(256))},
)
own = SkillDefinition(
    name=f"{sys.argv[1]}-stock", description="Count the warehouse stock.", instructions="Count."
)
MCPServer("shop", extensions=[Skills(refunds, own)], log_level="WARNING").run("stdio")

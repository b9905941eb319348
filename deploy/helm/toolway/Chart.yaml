apiVersion: v2
name: toolway
description: An MCP gateway that puts many servers behind one URL and two tools.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"

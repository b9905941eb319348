"""Convert three public benchmarks into five sets for `tests.bench.quality`.

    python -m tests.bench.public_sets GORILLA SEAL_TOOLS RESTGPT FOLDER

The first three are clones. The figures in the manual are for ShishirPatil/gorilla at 6ea57973,
fairyshine/Seal-Tools at ce753ecd and Yifan-Song793/RestGPT at d9901286.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

LONGEST_QUERY = 4000
TURN_APIS = """
    gorilla_file_system math_api message_api posting_api ticket_api trading_bot travel_booking vehicle_control
"""


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


class SetBuilder:
    def __init__(self):
        self.tools, self.relevant = {}, defaultdict(set)

    def tool(self, server, name, description, schema):
        """The first definition of a name stands. Returns the tool's key."""
        key = server, name.replace(".", "_")
        text = json.dumps({**schema, "type": "object"})
        schema = json.loads(text.replace('"dict"', '"object"').replace('"float"', '"number"'))
        definition = {"server": server, "name": key[1], "description": description, "inputSchema": schema}
        self.tools.setdefault(key, definition)
        return key

    def query(self, text, keys):
        if keys and len(text) < LONGEST_QUERY:
            self.relevant[text].update(keys)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tools.json").write_text(json.dumps(list(self.tools.values())))
        lines = [
            json.dumps({"query": text, "relevant": sorted(keys)}) for text, keys in self.relevant.items()
        ]
        (folder / "queries.jsonl").write_text("\n".join(lines) + "\n")


def bfcl_cases(data, name):
    file = f"BFCL_v4_{name}.json"
    answers = [each["ground_truth"] for each in json_lines(data / "possible_answer" / file)]
    return zip(json_lines(data / file), answers, strict=True)


def bfcl_single_turn(data, *names):
    built = SetBuilder()
    for case, calls in (pair for name in names for pair in bfcl_cases(data, name)):
        for each in case["function"]:
            built.tool("api", each["name"], each["description"], each["parameters"])
        said = [message["content"] for message in case["question"][0] if message["role"] == "user"]
        built.query(said[-1], [("api", name.replace(".", "_")) for call in calls for name in call])
    return built


def bfcl_turns(data):
    built = SetBuilder()
    for api in TURN_APIS.split():
        for each in json_lines(data / "multi_turn_func_doc" / f"{api}.json"):
            built.tool(api, each["name"], each["description"], each["parameters"])
    for case, turns in bfcl_cases(data, "multi_turn_base"):
        for messages, calls in zip(case["question"], turns, strict=False):
            called = {call.partition("(")[0] for call in calls}
            built.query(messages[0]["content"], [key for key in built.tools if key[1] in called])
    return built


def seal(data):
    built = SetBuilder()
    for each in json_lines(data / "tool.jsonl"):
        properties = {
            name: {"description": about["description"]} for name, about in each["parameters"].items()
        }
        built.tool("api", each["api_name"], each["api_description"], {"properties": properties})
    for name in ("dev", "test_in_domain", "test_out_domain"):
        for case in json_lines(data / f"{name}.jsonl"):
            if len(case["calling"]) == 1:
                built.query(case["query"], [("api", case["calling"][0]["api"])])
    return built


def restbench(clone):
    built = SetBuilder()
    for api in ("spotify", "tmdb"):
        keys = {}
        for path, methods in json.loads((clone / f"specs/{api}_oas.json").read_bytes())["paths"].items():
            for method, operation in methods.items():
                if isinstance(operation, dict) and "operationId" in operation:
                    keys[f"{method.upper()} {path}"] = built.tool(api, *operation_as_tool(operation))
        for case in json.loads((clone / f"datasets/{api}.json").read_bytes()):
            built.query(
                case["query"], [keys[step] for step in map(str.strip, case["solution"]) if step in keys]
            )
    return built


def operation_as_tool(operation):
    properties = {
        each["name"]: {
            "description": each.get("description") or each.get("schema", {}).get("description", "")
        }
        for each in operation.get("parameters", [])
        if "name" in each
    }
    description = f"{operation.get('summary', '')}. {operation.get('description', '')}".strip()
    return operation["operationId"], description, {"properties": properties}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("gorilla", "seal_tools", "restgpt", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    bfcl = args.gorilla / "berkeley-function-call-leaderboard/bfcl_eval/data"
    bfcl_single_turn(bfcl, "live_multiple", "live_simple").save(args.folder / "bfcl-live")
    bfcl_single_turn(bfcl, "simple_python", "multiple").save(args.folder / "bfcl-expert")
    bfcl_turns(bfcl).save(args.folder / "bfcl-turns")
    seal(args.seal_tools / "Seal-Tools_Dataset").save(args.folder / "seal")
    restbench(args.restgpt).save(args.folder / "restbench")


if __name__ == "__main__":
    main()

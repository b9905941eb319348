"""Tools that run as tasks, for a modern mock upstream. The conformance suite fixes their names."""

import asyncio
import secrets

from tests.support.mock import FORM, META, Failure, text, tool

TASKS = META + "tasks"
QUESTION = {"method": "elicitation/create", "params": FORM}
NEEDS_TASKS = {
    "code": -32021,
    "message": "Tasks only.",
    "data": {"requiredCapabilities": {"extensions": {TASKS: {}}}},
}


class Task:
    def __init__(self, work, arguments):
        self.id, self.questions, self.answers = secrets.token_hex(8), {}, {}
        self.answered, self.message = asyncio.Event(), "Started."
        self.running = asyncio.create_task(work(self, **arguments))

    async def ask(self, *keys):
        self.questions = dict.fromkeys(keys, QUESTION)
        await self.answered.wait()
        return self.answers

    def answer(self, answers):
        self.answers |= {key: answers[key] for key in answers if self.questions.pop(key, None)}
        if not self.questions:
            self.answered.set()

    def state(self):
        at = "2027-01-01T00:00:00Z"
        state = {"taskId": self.id, "createdAt": at, "lastUpdatedAt": at, "statusMessage": self.message}
        state |= {"ttlMs": 600_000, "pollIntervalMs": 50}
        if not self.running.done():
            asking = {"status": "input_required", "inputRequests": self.questions}
            return state | (asking if self.questions else {"status": "working"})
        if self.running.cancelled():
            return state | {"status": "cancelled"}
        if error := self.running.exception():
            return state | {"status": "failed", "error": error.args[0]}
        return state | {"status": "completed", "result": self.running.result()}


async def slow_compute(task, seconds=0, label=""):
    task.message = "Computing."
    await asyncio.sleep(seconds)
    return text(f"Computed {label}.")


async def failing_job(task):
    await asyncio.sleep(0.1)
    return {**text("The job failed."), "isError": True}


async def protocol_error_job(task):
    raise Failure({"code": -32603, "message": "The job crashed."})


async def confirm_delete(task, filename=""):
    return text({"deleted": filename, **await task.ask("confirm")})


async def multi_input(task):
    return text(await task.ask("first", "second"))


def add_task_tools(mock):
    """Returns the tasks that have been made, by id."""
    tasks = {}

    def declared(params):
        return TASKS in params["_meta"].get(META + "clientCapabilities", {}).get("extensions", {})

    def start(work, arguments):
        task = Task(work, arguments)
        tasks[task.id] = task
        return task

    def as_tool(work, required=False):
        async def call(params, emit):
            if required and not declared(params):
                raise Failure(NEEDS_TASKS)
            task = start(work, params.get("arguments") or {})
            return {**task.state(), "resultType": "task"} if declared(params) else await task.running

        mock.tools.append(tool(work.__name__))
        mock.handlers[work.__name__] = call

    def named(params):
        if params["taskId"] not in tasks:
            raise Failure({"code": -32602, "message": "No such task."})
        return tasks[params["taskId"]]

    async def get(params, emit):
        return named(params).state()

    async def update(params, emit):
        named(params).answer(params["inputResponses"])
        return {}

    async def cancel(params, emit):
        named(params).running.cancel()
        return {}

    async def greet(params, emit):
        return text(f"Hello, {params['arguments']['name']}!")

    async def ask_then_start(params, emit):
        if "inputResponses" not in params:
            return {"resultType": "input_required", "inputRequests": {"user_name": QUESTION}}
        name = params["inputResponses"]["user_name"]["content"]["name"]
        return {**start(slow_compute, {"label": name}).state(), "resultType": "task"}

    as_tool(slow_compute)
    for work in (failing_job, protocol_error_job, confirm_delete, multi_input):
        as_tool(work, required=True)
    mock.tools += [tool("greet"), tool("test_tool_with_task")]
    mock.handlers |= {"greet": greet, "test_tool_with_task": ask_then_start}
    mock.handlers |= {"tasks/get": get, "tasks/update": update, "tasks/cancel": cancel}
    mock.capabilities["extensions"] = {TASKS: {}}
    return tasks

"""Twelve public servers, and calls to them as a model would write them.

Each call is a tool's name and its arguments; most give only the arguments that are truly needed. In a command
or an argument, DIR stands for an empty folder, PAGE for a web page on loopback, and PORT for a Valkey server.
"""

from tests.bench.packages import GIT_SERVER, TIME_SERVER, Package
from tests.bench.tasks import NODE_PROGRAMS

PLAYWRIGHT = Package("npm", "@playwright/mcp", "0.0.88")
THINKING = Package("npm", "@modelcontextprotocol/server-sequential-thinking", "2026.8.31")
EXCEL = Package("pypi", "excel-mcp-server", "2.2.2")
WORD = Package("pypi", "office-word-mcp-server", "1.1.11")
SQLITE = Package("pypi", "mcp-server-sqlite", "2025.4.25", ("mcp==1.30.0",))
REDIS = Package("pypi", "redis-mcp-server", "0.5.1")
CALCULATOR = Package("pypi", "mcp-server-calculator", "0.2.1")

_BROWSER = [
    "--headless",
    "--isolated",
    "--no-sandbox",
    "--executable-path",
    "CHROMIUM",
    "--output-dir",
    "DIR",
]
# Each server's package, unless `tests/node` holds it, and its command.
SERVERS = {
    "playwright": (PLAYWRIGHT, [PLAYWRIGHT.program("playwright-mcp"), *_BROWSER, "--timeout-settle", "1"]),
    "files": (None, [NODE_PROGRAMS / "mcp-server-filesystem", "DIR"]),
    "memory": (None, [NODE_PROGRAMS / "mcp-server-memory"]),
    "everything": (None, [NODE_PROGRAMS / "mcp-server-everything"]),
    "thinking": (THINKING, [THINKING.program("mcp-server-sequential-thinking")]),
    "git": (GIT_SERVER, [GIT_SERVER.program("mcp-server-git")]),
    "time": (TIME_SERVER, [TIME_SERVER.program("mcp-server-time")]),
    "sqlite": (SQLITE, [SQLITE.program("mcp-server-sqlite"), "--db-path", "DIR/shop.db"]),
    "excel": (EXCEL, [EXCEL.program("excel-mcp-server"), "stdio"]),
    "word": (WORD, [WORD.program("word_mcp_server")]),
    "redis": (
        REDIS,
        [REDIS.program("redis-mcp-server"), "--host", "127.0.0.1", "--port", "PORT", "--db", "DB"],
    ),
    "calculator": (CALCULATOR, [CALCULATOR.program("mcp-server-calculator")]),
}

PAGE = """<!doctype html><title>Order</title><link rel="icon" href="data:,"><h1>Order for José</h1>
<input id="name" aria-label="Name"><select id="size" aria-label="Size"><option>S<option>L</select>
<button id="send" onclick="document.title = 'Sent'">Send</button>"""

_REPO, _BOOK, _DOC = {"repo_path": "DIR"}, {"path": "DIR/book.xlsx"}, {"filename": "DIR/letter.docx"}
_SHEET, _TABLE = {**_BOOK, "sheet": "Orders"}, {**_DOC, "table_index": 0}
_JOSE = {"name": "José", "entityType": "person", "observations": ["lives in Zürich"]}
_KNOWS = {"from": "José", "to": "Ann", "relationType": "knows"}
_ROWS = [["item", "count"], ["bolt", 3], ["nut", 1.5], ["washer", None]]

CALLS = {
    "playwright": [
        ("browser_navigate", {"url": "PAGE"}),
        ("browser_resize", {"width": 400, "height": 300}),
        ("browser_take_screenshot", {}),
        ("browser_snapshot", {}),
        ("browser_console_messages", {}),
        ("browser_network_requests", {}),
        ("browser_type", {"target": "#name", "text": "José"}),
        ("browser_select_option", {"target": "#size", "values": ["L"]}),
        ("browser_hover", {"target": "#send"}),
        ("browser_click", {"target": "#send"}),
        ("browser_press_key", {"key": "Tab"}),
        ("browser_evaluate", {"function": "() => ({title: document.title})"}),
        ("browser_wait_for", {"text": "Order"}),
        ("browser_tabs", {"action": "list"}),
        ("browser_close", {}),
    ],
    "files": [
        ("list_allowed_directories", {}),
        ("create_directory", {"path": "DIR/new"}),
        ("write_file", {"path": "DIR/new/a.json", "content": '{\n\t"content": "C:\\\\Users", "n": 1.0\n}\n'}),
        ("read_text_file", {"path": "DIR/new/a.json"}),
        ("read_text_file", {"path": "DIR/new/a.json", "head": 1}),
        ("read_file", {"path": "DIR/notes.txt"}),
        ("read_multiple_files", {"paths": ["DIR/notes.txt", "DIR/missing.txt"]}),
        ("read_media_file", {"path": "DIR/dot.png"}),
        ("edit_file", {"path": "DIR/notes.txt", "edits": [{"oldText": "one", "newText": "1"}]}),
        ("move_file", {"source": "DIR/notes.txt", "destination": "DIR/new/notes.txt"}),
        ("list_directory", {"path": "DIR/new"}),
        ("list_directory_with_sizes", {"path": "DIR/new"}),
        ("directory_tree", {"path": "DIR/new"}),
        ("search_files", {"path": "DIR/new", "pattern": "*.txt"}),
        ("get_file_info", {"path": "DIR/new/notes.txt"}),
    ],
    "memory": [
        ("create_entities", {"entities": [_JOSE, {**_JOSE, "name": "Ann"}]}),
        ("create_relations", {"relations": [_KNOWS]}),
        ("add_observations", {"observations": [{"entityName": "Ann", "contents": ["rows"]}]}),
        ("search_nodes", {"query": "Zürich"}),
        ("open_nodes", {"names": ["Ann"]}),
        ("delete_observations", {"deletions": [{"entityName": "Ann", "observations": ["rows"]}]}),
        ("delete_relations", {"relations": [_KNOWS]}),
        ("delete_entities", {"entityNames": ["Ann"]}),
        ("read_graph", {"unused": True}),
    ],
    "everything": [
        ("echo", {"message": "42"}),
        ("get-sum", {"a": 1, "b": 2.5}),
        ("get-tiny-image", {}),
        ("get-annotated-message", {"messageType": "error"}),
        ("get-structured-content", {"location": "Chicago"}),
        ("get-resource-reference", {}),
        ("get-resource-links", {}),
    ],
    "thinking": [
        (
            "sequentialthinking",
            {"thought": "a", "nextThoughtNeeded": True, "thoughtNumber": 1, "totalThoughts": 2},
        ),
        (
            "sequentialthinking",
            {"thought": "b", "nextThoughtNeeded": "false", "thoughtNumber": "2", "totalThoughts": "2"},
        ),
    ],
    "git": [
        ("git_add", {**_REPO, "files": ["notes.txt"]}),
        ("git_diff_staged", _REPO),
        ("git_commit", {**_REPO, "message": "Add notes"}),
        ("git_status", _REPO),
        ("git_log", _REPO),
        ("git_log", {**_REPO, "max_count": 1, "start_timestamp": None}),
        ("git_show", {**_REPO, "revision": "HEAD"}),
        ("git_create_branch", {**_REPO, "branch_name": "next"}),
        ("git_checkout", {**_REPO, "branch_name": "next"}),
        ("git_branch", {**_REPO, "branch_type": "local"}),
        ("git_diff", {**_REPO, "target": "HEAD"}),
        ("git_diff_unstaged", _REPO),
        ("git_reset", _REPO),
    ],
    "time": [
        ("get_current_time", {"timezone": "Asia/Tokyo"}),
        ("convert_time", {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Kolkata"}),
    ],
    "sqlite": [
        ("create_table", {"query": "CREATE TABLE orders (id INTEGER, city TEXT)"}),
        ("write_query", {"query": "INSERT INTO orders VALUES (9007199254740993, 'Zürich')"}),
        ("read_query", {"query": "SELECT * FROM orders"}),
        ("list_tables", {}),
        ("describe_table", {"table_name": "orders"}),
        ("append_insight", {"insight": "One order."}),
    ],
    "excel": [
        ("create_workbook", _BOOK),
        ("create_sheet", {**_BOOK, "new_name": "Orders"}),
        ("write_range", {**_SHEET, "at": "A1", "rows": _ROWS}),
        ("read_range", _SHEET),
        ("describe_sheet", _SHEET),
        ("describe_workbook", _BOOK),
        ("find_cells", {**_BOOK, "query": "nut"}),
        ("replace_cells", {**_BOOK, "query": "nut", "replacement": "7"}),
        ("copy_range", {**_SHEET, "range": "A1:B2", "at": "D1"}),
        ("clear_range", {**_SHEET, "range": "D1:E2"}),
        ("merge_cells", {**_SHEET, "range": "G1:H1"}),
        ("format_range", {**_SHEET, "range": "A1:B1", "style": {"bold": True}}),
        ("insert_rows_or_columns", {**_SHEET, "axis": "rows", "start": "2"}),
        ("delete_rows_or_columns", {**_SHEET, "axis": "rows", "start": 2}),
        ("set_note", {**_SHEET, "cell": "A1", "text": "true"}),
        ("delete_note", {**_SHEET, "cell": "A1"}),
        ("set_defined_name", {**_BOOK, "name": "counts", "refers_to": "Orders!$B$2:$B$3"}),
        ("delete_defined_name", {**_BOOK, "name": "counts"}),
        ("export_csv", {**_SHEET, "csv_path": "DIR/orders.csv"}),
        ("copy_sheet", {**_SHEET, "new_name": "Copy"}),
        ("rename_sheet", {**_BOOK, "sheet": "Copy", "new_name": "Old"}),
        ("delete_sheet", {**_BOOK, "sheet": "Old"}),
    ],
    "word": [
        ("create_document", _DOC),
        ("add_heading", {**_DOC, "text": "Dear José"}),
        ("add_paragraph", {**_DOC, "text": "Your order is late."}),
        ("add_table", {**_DOC, "rows": "2", "cols": 2}),
        ("add_page_break", _DOC),
        ("format_table", _TABLE),
        ("highlight_table_header", _TABLE),
        ("set_table_width", {**_TABLE, "width": "300.5"}),
        ("search_and_replace", {**_DOC, "find_text": "late", "replace_text": "sent"}),
        ("find_text_in_document", {**_DOC, "text_to_find": "sent", "match_case": "true"}),
        ("get_paragraph_text_from_document", {**_DOC, "paragraph_index": 1.0}),
        ("get_document_outline", _DOC),
        ("get_document_text", _DOC),
        ("get_all_comments", _DOC),
        ("delete_paragraph", {**_DOC, "paragraph_index": 0}),
    ],
    "redis": [
        ("set", {"key": "order", "value": {"id": 7}}),
        ("get", {"key": "order"}),
        ("type", {"key": "order"}),
        ("rename", {"old_key": "order", "new_key": "old"}),
        ("expire", {"name": "old", "expire_seconds": "600"}),
        ("delete", {"key": "old"}),
        ("hset", {"name": "h", "key": "status", "value": "failed"}),
        ("hget", {"name": "h", "key": "status"}),
        ("hgetall", {"name": "h"}),
        ("hexists", {"name": "h", "key": "other"}),
        ("rpush", {"name": "l", "value": 1.5}),
        ("lpush", {"name": "l", "value": "007"}),
        ("lrange", {"name": "l", "start": 0, "stop": -1}),
        ("llen", {"name": "l"}),
        ("sadd", {"name": "s", "value": "a"}),
        ("smembers", {"name": "s"}),
        ("zadd", {"key": "z", "score": 1, "member": "a"}),
        ("zrange", {"key": "z", "start": 0, "end": -1}),
        ("scan_all_keys", {"pattern": "none*"}),
        ("dbsize", {}),
    ],
    "calculator": [("calculate", {"expression": "2 ** 70"})],
}

"""A small catalog, and searches on it through the rankers' interface."""

import json
import math
from itertools import groupby

from gateway.search.cache import ranker
from gateway.search.interface import Part, ToolText


def tool(name, description="", schema=None, *, title="", about=""):
    server, _, short_name = name.partition("__")
    encoded = schema if isinstance(schema, bytes) else json.dumps(schema or {"type": "object"}).encode()
    return ToolText(name, short_name, server, about, title, description, encoded)


def takes(**parameters):
    return {"type": "object", "properties": parameters}


TOOLS = [
    tool("files__read_file", "Read the contents of a file.", takes(path={"type": "string"})),
    tool("files__read_multiple_files", "Read a file, and read another file: reads files, file by file."),
    tool("files__create_directory", "Create a new directory."),
    tool("files__search", "Look for text under a path."),
    tool("code__create_pull_request", "Open a request to merge one branch into another."),
    tool("code__listCommits", "The history of a branch."),
    tool("code__delete_branch", "Delete a branch."),
    tool("code__checkout", "Move the work tree to a revision."),
    tool("code__search", "Look for text in repositories."),
    tool("tracker__create_issue", "Report a problem.", takes(priority={"enum": ["blocker", "trivial"]})),
    tool("tracker__get_user", "One account."),
    tool("tracker__getUser", "One account, in the old format."),
    tool("tracker__search", "Look for text in issues."),
    tool("browser__handle_dialog", "Accept or dismiss a dialog."),
    tool("browser__take_screenshot", "Capture the visible page."),
    tool("browser__take_heapsnapshot", "Record what is allocated."),
    tool("shop__browse_catalog", "The catalog of products, with the catalog's prices."),
    tool("shop__menu", "Dishes of the café.", title="Lunch specials"),
    tool("kubernetes__logs", "Print what a container wrote."),
    tool("kubernetes__scale", "Set the number of replicas."),
    tool("acme__submit", "Hand in a form.", about="Payroll and expenses"),
    tool("asia__tenki", "東京の天気予報を取得します"),
    tool("asia__huoche", "查询火车票余票信息"),
    tool("asia__jusik", "주식가격을 조회합니다"),
    tool("asia__honyaku", "", takes(text={"description": "翻訳する文章"})),
    tool("music__play_song", "Play a track from an album."),
]


class Search:
    """`indexes` is how many the servers are divided among, as if some belonged to one caller."""

    def __init__(self, tools, ranking="hybrid", indexes=1):
        self.ranker, self.names = ranker(ranking), [each.name for each in tools]
        servers = [list(own) for _, own in groupby(tools, lambda each: each.server)]
        size = math.ceil(len(servers) / indexes) or 1
        groups = [servers[at : at + size] for at in range(0, len(servers), size)]
        self.indexes = [(self.ranker.combine(list(map(self.ranker.prepare, each))), each) for each in groups]

    def rank(self, query, count=10, hidden=()):
        parts = [
            Part(index, bytes(each.name not in hidden for own in servers for each in own))
            for index, servers in self.indexes
        ]
        return self.ranker.rank(query, parts, count)

    def __call__(self, query, count=10, hidden=()):
        return [self.names[at] for at in self.rank(query, count, hidden).positions]

"""A FastAPI service that answers with what it decoded: python fastapi_server.py PORT"""

import sys
from typing import Annotated

import uvicorn
from fastapi import Cookie, FastAPI, Form, Header, Query, UploadFile
from pydantic import BaseModel

application = FastAPI(generate_unique_id_function=lambda route: route.name)


class Tree(BaseModel):
    name: str | None
    children: list["Tree"]


@application.put("/trees/{file_path:path}")
def plant(
    file_path: str,
    tree: Tree,
    tag: Annotated[list[str] | None, Query()] = None,
    x_trace: Annotated[str | None, Header()] = None,
    theme: Annotated[str | None, Cookie()] = None,
):
    return [file_path, tag, x_trace, theme, tree]


@application.post("/uploads")
def upload(
    files: list[UploadFile],
    note: Annotated[str, Form()],
    count: Annotated[int, Form()],
    cover: UploadFile | None = None,
):
    return [[[each.filename, each.file.read().hex()] for each in [*files, cover]], note, count]


@application.post("/sessions")
def sign_in(user: Annotated[str, Form()]):
    return user


uvicorn.run(application, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")

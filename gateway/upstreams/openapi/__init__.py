"""A REST service as an upstream, with one tool for each operation of its OpenAPI file.

Listing goes from ``document`` (the file's text) through ``service`` and ``operations`` (tools) to
``schemas``. A call goes from ``requests`` and ``styles`` (arguments to HTTP) to ``responses``.
Only ``backend`` does any I/O.
"""

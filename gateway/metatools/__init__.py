"""``search_tools`` and ``execute_tools``. Knows no transport: it is handed the means to call a tool."""

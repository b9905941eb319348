"""``search_tools`` and ``execute_tools``. They know no upstream: routing hands them a way to call tools."""

"""Scripts: Python that a model sends in place of ``calls``, to loop, join and run calls side by side.

A script runs in Monty, a Python interpreter with no access to files, network or environment, in a worker
process. Monty pauses whenever the script needs something from outside, and the gateway supplies it.

    source.py    checks the script before anything runs, and rewrites what Monty lacks
    prelude.py   the code that runs in the sandbox before the script, and is its only way out
    workers.py   the worker processes, and their limits
    run.py       drives one script, and makes its calls through the ledger
    answers.py   what the model is told when the script has ended
"""

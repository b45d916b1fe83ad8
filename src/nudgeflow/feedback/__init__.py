"""Served answers, and what their users said of them. Each module uses only those below it.

dataset   collects the log into a DVC dataset, and removes what has expired or is to be erased
files     reads feedback, and the rated answers of other servers, from files
log       the append-only record that `serve --record` keeps
records   an answer, and feedback on one
"""

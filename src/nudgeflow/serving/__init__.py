"""Answers requests and files with a registered version, as it was scored. Each module uses only those below it.

app          OpenAI's routes, the key and the limits
service      a request from its admission to its finished answer, and the metrics
protocol     OpenAI's options and replies
recording    writes answers and feedback to the log
versions     which version answers, as the aliases move
canary       the challenger's share, and its ratings
prediction   a file's rows, with file_rows and file_formats
model        one loaded version: from a question to an answer
generators   either engine, for requests that come and go
"""

"""Message passing along time, for any template, on the sliced layout.

`sends` turns a slice into messages, `binding` puts the slices into loops, and `schedules` names the
passes that answer each query.
"""

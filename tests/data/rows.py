import json


def write_rows(path, *rows):
    """Write JSON Lines; a string is written as it is."""
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def grounding(**changes):
    return {"id": "a", "video": "v.mp4", "query": "a man opens the door", "spans": [[3.0, 7.5]]} | changes

"""Runs the Python blocks of the Markdown page named on the command line, in order, as one program."""

import pathlib
import re
import sys

page = pathlib.Path(sys.argv[1])
blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
assert blocks, f"{page} has no Python blocks"
names = {"__name__": "__main__"}
for block in blocks:
    exec(compile(block, page.name, "exec"), names)
print(f"ran the {len(blocks)} blocks of {page.name}")

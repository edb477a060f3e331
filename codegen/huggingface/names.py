"""How a model on the Hub is named: OWNER/NAME, OWNER/NAME:QUANT or OWNER/NAME/FILE.gguf."""

import re

ON_HUB = re.compile(
    r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:[:/](?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?", re.ASCII
)

"""The cases that `doctor --report` adds to the quick matrix, by area."""

from fumehood.doctor.cases import browser, files, flow, limits, media, network, secrets, sequences, tools
from fumehood.doctor.matrix import Group

FURTHER: dict[str, list[Group]] = {
    "files": [files.reading, files.withholding, files.writing, files.coming_home],
    "network": [network.hosts, network.writes, network.addresses],
    "secrets": [secrets.echoes, secrets.operations, secrets.outputs],
    "private data": [flow.ways_out, flow.sources],
    "browser": [browser.requests, browser.hidden_text, browser.permissions, browser.passwords],
    "media": [media.attachments],
    "saved tools": [tools.worker, tools.calls],
    "limits": [limits.evasions, limits.budgets],
    "sequences": [sequences.repeats, sequences.conditions],
}

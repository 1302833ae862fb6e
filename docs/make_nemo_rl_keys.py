"""Writes the last part of from-nemo-rl.md from the converter's table. A test checks that it is current."""

from pathlib import Path

from nemo_rl_lite.config.nemo_rl_keys import Entry, Fate, entries

FILE = Path(__file__).with_name("from-nemo-rl.md")
FIRST_HEADING = "### Keys that carry over\n"
HEADINGS = {
    Fate.TRANSLATED: "### Keys that are translated\n\n| Keys | What becomes of them |",
    Fate.NOT_NEEDED: "### Keys that are not needed\n\n| Keys | Why not |",
    Fate.REFUSED: "### Keys that are refused\n\n"
    "Each is accepted as `null`, or with a value that turns its feature off.\n\n| Keys | Why |",
}


def keys_of(entry: Entry) -> list[str]:
    return [f"`{key.replace(',', ', ')}`" for key in entry.keys]


def page() -> str:
    lines = [FILE.read_text(encoding="utf-8").partition(FIRST_HEADING)[0] + FIRST_HEADING]
    lines += [f"- {key}" for entry in entries() if entry.fate is Fate.CARRIES_OVER for key in keys_of(entry)]
    for fate, heading in HEADINGS.items():
        lines += ["", heading, "|---|---|"]
        lines += [f"| {'<br>'.join(keys_of(entry))} | {entry.note} |" for entry in entries() if entry.fate is fate]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")

"""Opens a page in Chromium, and prints what a reader sees: `browser.py FILE [SCREENSHOT]`."""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

CELLS = "tables => tables.map(table => [...table.rows].map(row => [...row.cells].map(cell => cell.innerText.trim())))"

if __name__ == "__main__":
    chromium = shutil.which("chromium") or sys.exit("Install chromium, as .ci/run does.")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1100, "height": 900})
        seen = {"requests": [], "messages": []}
        page.on("request", lambda request: seen["requests"].append(request.url))
        page.on("console", lambda message: seen["messages"].append(message.text))
        page.goto(Path(sys.argv[1]).absolute().as_uri())
        if sys.argv[2:]:
            page.screenshot(path=sys.argv[2])
        seen["charts"] = page.locator("figcaption:visible").all_inner_texts()
        curves = page.locator("polyline:visible").all()
        seen["curve_width"] = max((curve.bounding_box()["width"] for curve in curves), default=0)
        page.click("summary")
        seen["charts_when_opened"] = page.locator("figcaption:visible").all_inner_texts()
        seen["tables"] = page.locator("table").evaluate_all(CELLS)
        seen["scrolls_sideways"] = page.evaluate("document.documentElement.scrollWidth > innerWidth")
        print(json.dumps(seen | {"title": page.title()}))

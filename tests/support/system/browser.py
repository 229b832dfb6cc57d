"""The system's Chromium, and a tab that notes what a page should never do."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from support.lab import TIMEOUT_S
from support.programs import needs

FLAGS = [
    "--disable-gpu",
    "--disable-software-rasterizer",  # a GPU in software would take seconds of a core
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Chromium calls its maker
]


@contextlib.contextmanager
def chromium():
    program = needs("chromium")
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


class Tab:
    def __init__(self, browser):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], color_scheme="light")
        self.page, self.complaints, self.requests = context.new_page(), [], []
        self.page.set_default_timeout(TIMEOUT_S * 1000)
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(error.stack))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def refreshed(self):
        """Waits for a refresh that begins after this call. Each asks for /healthz, and shows the time."""
        with self.page.expect_request("**/healthz"):
            shown = self.page.locator("#pulse").text_content()
        expect(self.page.locator("#pulse")).not_to_have_text(shown)

    def hide(self, hidden):
        """A headless browser never hides a tab by itself."""
        self.page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    def pixels(self, colour):
        """How many of the canvas's pixels have the colour that the style sheet gives this name."""
        return self.page.locator("canvas").evaluate(
            """(canvas, name) => {
                const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(`--${name}`).slice(1), 16);
                const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
                copy.drawImage(canvas, 0, 0);
                const {data} = copy.getImageData(0, 0, canvas.width, canvas.height);
                let found = 0;
                for (let i = 0; i < data.length; i += 4)
                    found += (data[i] << 16 | data[i + 1] << 8 | data[i + 2]) === wanted;
                return found;
            }""",
            colour,
        )

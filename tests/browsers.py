"""One tab of Chromium or of Firefox, with the same few ways to use a page.

Playwright cannot drive a Firefox that it did not build, so Mozilla's own client does that.
"""

import base64
import time
from contextlib import contextmanager

from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from playwright.sync_api import sync_playwright
from support import free_port, need

DESKTOP_PX, PHONE_PX, HEIGHT_PX = 1250, 380, 850


class Tab:
    """Points are in the window's pixels. A stroke is a press, moves and a release."""

    def text(self, selector):
        """Of all that match and are shown."""
        return "\n".join(self.each(selector, "one.checkVisibility() ? one.innerText : ''")).strip()

    def each(self, selector, expression):
        return self.js(f"[...document.querySelectorAll({selector!r})].map((one) => {expression})")

    def point(self, selector, x=0.5, y=0.5):
        """At those shares of the first that matches, which is scrolled into view."""
        box = self.js(
            f"((one) => (one.scrollIntoView({{block: 'center'}}), one.getBoundingClientRect()))"
            f"(document.querySelector({selector!r})).toJSON()"
        )
        return round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"])

    def click(self, selector):
        self.strokes([self.point(selector)])

    def drag(self, selector, from_x, to_x, y=0.5, **how):
        points = [self.point(selector, from_x + (to_x - from_x) * n / 3, y) for n in range(4)]
        self.strokes(points, **how)

    def wait_for(self, expression):
        deadline = time.monotonic() + 10
        while not self.js(expression):
            assert time.monotonic() < deadline, expression
            time.sleep(0.02)


class Chromium(Tab):
    """It is offline, and a console message, a dialog or a request is trouble."""

    def __init__(self, browser):
        self.page, self._trouble = browser.new_page(offline=True, has_touch=True), []
        self._session, self._address = self.page.context.new_cdp_session(self.page), None
        for event in ("console", "pageerror", "dialog"):
            self.page.on(event, self._trouble.append)
        self.page.on(
            "request", lambda one: one.url.startswith(self._address) or self._trouble.append(one)
        )

    def open(self, path, width_px=DESKTOP_PX, is_dark=False):
        self._address = path.as_uri()
        self.page.goto("about:blank")
        self.page.set_viewport_size({"width": width_px, "height": HEIGHT_PX})
        self.page.emulate_media(color_scheme="dark" if is_dark else "light")
        self.page.goto(self._address)

    def js(self, expression):
        return self.page.evaluate(expression)

    def reload(self):
        self.page.reload()

    def hover(self, point):
        self.page.mouse.move(*point)

    def strokes(self, *strokes, by_finger=False):
        for count, points in enumerate(strokes, 1):
            if by_finger:
                for at, (x, y) in enumerate(points):
                    self._touch("touchMove" if at else "touchStart", [{"x": x, "y": y}])
                self._touch("touchEnd", [])
                continue
            self.hover(points[0])
            self.page.mouse.down(click_count=count)
            for point in points[1:]:
                self.hover(point)
            self.page.mouse.up(click_count=count)

    def _touch(self, kind, points):
        self._session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def pdf(self):
        return self.page.pdf(print_background=True)

    def take_trouble(self):
        found, self._trouble[:] = list(self._trouble), []
        return found


class Firefox(Tab):
    _KEYS = (
        ("ArrowLeft", Keys.ARROW_LEFT), ("ArrowRight", Keys.ARROW_RIGHT), ("Tab", Keys.TAB),
        ("ArrowUp", Keys.ARROW_UP), ("ArrowDown", Keys.ARROW_DOWN), ("Enter", Keys.RETURN),
        ("Shift", Keys.SHIFT), ("End", Keys.END), ("Home", Keys.HOME),
    )  # fmt: skip

    def __init__(self, client):
        self._client, self._looks = client, None

    def open(self, path, width_px=DESKTOP_PX, is_dark=False):
        if self._looks != (width_px, is_dark):
            self._looks = width_px, is_dark
            # A window cannot be as narrow as a phone, but the page in it can.
            with self._client.using_context("chrome"):
                self._client.execute_script(
                    f"gBrowser.selectedBrowser.style.maxWidth = '{width_px}px'"
                )
            self._client.set_pref(
                "layout.css.prefers-color-scheme.content-override", int(not is_dark)
            )
        self._client.navigate(path.as_uri())
        self.js("addEventListener('error', (event) => { window.trouble = [event.message]; })")

    def js(self, expression):
        return self._client.execute_script(f"return ({expression})", sandbox=None)

    def reload(self):
        self._client.refresh()

    def _pointer(self, kind):
        return self._client.actions.sequence("pointer", kind, {"pointerType": kind})

    def hover(self, point):
        self._pointer("mouse").pointer_move(*point).perform()

    def strokes(self, *strokes, by_finger=False):
        pointer = self._pointer("touch" if by_finger else "mouse")
        for first, *rest in strokes:
            pointer.pointer_move(*first).pointer_down()
            for point in rest:
                pointer.pointer_move(*point)
            pointer.pointer_up()
        pointer.perform()
        self._client.actions.release()

    def press(self, *keys):
        keyboard = self._client.actions.sequence("key", "keyboard")
        for key in keys:
            held = [dict(self._KEYS).get(one, one) for one in key.split("+") if one] or ["+"]
            for one in held:
                keyboard.key_down(one)
            for one in reversed(held):
                keyboard.key_up(one)
        keyboard.perform()

    def pdf(self):
        printed = self._client._send_message("WebDriver:Print", {"background": True}, key="value")
        return base64.b64decode(printed)

    def take_trouble(self):
        return self.js("window.trouble?.splice(0) ?? []")


@contextmanager
def chromium():
    program = need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield Chromium(browser)
        browser.close()


@contextmanager
def firefox(folder):
    client = Marionette(
        bin=need("firefox-esr"),
        port=free_port(),
        headless=True,
        workspace=str(folder),
        gecko_log=str(folder / "firefox.log"),
    )
    try:
        client.start_session()
        client.set_window_rect(width=DESKTOP_PX, height=HEIGHT_PX)
        yield Firefox(client)
    finally:
        client.cleanup()

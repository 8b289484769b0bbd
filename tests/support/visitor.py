"""A person at the playground: with a mouse on a desktop, or with a keyboard alone at a phone's width."""

import mimetypes

from playwright.sync_api import expect

KINDS = {"Noul": "Yes or no", "Choice": "One option", "Score": "A scale"}
IS_IN_TAB_ORDER = "node => node.tabIndex >= 0 && !node.disabled && node.checkVisibility()"
BRING_FILE = """([kind, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, {type}));
    const Kind = kind === "drop" ? DragEvent : ClipboardEvent;
    dispatchEvent(new Kind(kind, {dataTransfer: data, clipboardData: data}));
}"""
WORK = """() => [
    text.value,
    [...photos.querySelectorAll("img")].map((image) => image.alt),
    [...questions.querySelectorAll("[name=text]")].map((field) => field.value),
]"""


class Visitor:
    def __init__(self, page, on_phone):
        self.page = page
        self.on_phone = on_phone
        self.document = page.get_by_label("Document", exact=True).and_(page.locator("textarea"))
        page.set_viewport_size({"width": 340, "height": 700} if on_phone else {"width": 1280, "height": 800})

    def card(self, index):
        return self.page.locator("article").nth(index)

    def field(self, index, name):
        return self.card(index).locator(f"[name={name}]")

    def work(self):
        return self.page.evaluate(WORK)

    def _reach(self, control):
        expect(control).to_be_visible()
        assert control.evaluate(IS_IN_TAB_ORDER)
        control.focus()

    def press(self, control):
        """Takes a control, or a button's name."""
        if isinstance(control, str):
            control = self.page.get_by_role("button", name=control, exact=True)
        if not self.on_phone:
            return control.click()
        self._reach(control)
        return self.page.keyboard.press("Enter" if control.evaluate("node => node.matches('a')") else "Space")

    def write(self, field, text):
        self._reach(field)
        field.fill(text)

    def select(self, menu, label):
        if self.on_phone:
            self._reach(menu)
            self.page.keyboard.type(label)
        else:
            menu.select_option(label=label)

    def choose_file(self, button, name, content):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files({"name": name, "mimeType": mimetypes.guess_type(name)[0], "buffer": content})
        expect(self.page.locator("#status")).not_to_contain_text("Opening")

    def bring_file(self, how, name, content):
        """`how` is drop or paste."""
        self.page.evaluate(BRING_FILE, [how, name, mimetypes.guess_type(name)[0], [*content]])

    def start(self, server, text, question=None):
        """Opens the page, clears it, and writes a text and perhaps a question."""
        self.page.goto(server.url)
        self.press("Clear all")
        self.write(self.document, text)
        if question is not None:
            self.press("Add a question")
            self.page.keyboard.insert_text(question)

    def add_question(self, index, name, question):
        self.press("Add a question")
        self.page.keyboard.insert_text(question.instructions)
        self.press(self.card(index).locator("summary"))
        self.write(self.field(index, "id"), name)
        if question.criteria:
            self.select(self.field(index, "type"), KINDS[type(question).__name__])
            self.write(self.field(index, "options"), "\n".join(question.criteria))

    def ask(self):
        self.press("Ask")
        expect(self.page.locator("#status")).to_contain_text("Answered")

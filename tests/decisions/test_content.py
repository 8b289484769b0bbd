"""Content as texts and images, and the bound on rendering it."""

import json
import random
import tracemalloc

import pytest

import umbel
from support.pictures import square
from umbel.decisions.content import MAX_RENDERED_CHARACTERS, render
from umbel.decisions.questions import as_wire, read_question, wording
from umbel.decisions.rich_text import RichText

RED, BLUE = umbel.Image(square("red")), umbel.Image(square("blue"))


def test_images_stay_whole_between_the_texts():
    text = render({"a": [RED, "x\ny"], "b": {"c": BLUE}})
    assert text.parts == ("a:\n  - ", RED, "\n  - x\n    y\nb:\n  c: ", BLUE)


def test_a_splice_is_that_of_the_text_unless_it_cuts_an_image():
    draw, refused = random.Random(0), 0
    for _ in range(300):
        text = RichText.of(*draw.choices(["a parcel came late, " * 4, "", RED, BLUE], k=4))
        shown = str(text)
        start, stop = sorted(draw.choices(range(len(shown) + 1), k=2))
        cuts_an_image = any(shown.rfind("<", 0, at) > shown.rfind(">", 0, at) for at in (start, stop))
        if cuts_an_image:
            refused += 1
            with pytest.raises(umbel.InputError, match="all of it or none"):
                text.spliced(start, stop, "new")
        else:
            spliced = text.spliced(start, stop, "new")
            assert str(spliced) == shown[:start] + "new" + shown[stop:]
            assert len(spliced.images) == str(spliced).count("<image:")
    assert 30 < refused < 270


def test_json_that_indenting_would_inflate_is_refused_before_it_is_built(model):
    state = "\n" * (MAX_RENDERED_CHARACTERS // 30)
    for _ in range(30):
        state = [state]
    tracemalloc.start()
    with pytest.raises(umbel.ContextError, match="about"):
        model.ask(state, {"q": umbel.Noul("Late?")})
    with pytest.raises(umbel.InputError, match="more than the limit of"):
        umbel.Noul(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MAX_RENDERED_CHARACTERS / 4


def test_a_question_with_an_image_can_be_stored_and_keeps_its_wording():
    question = umbel.Score("Which?", [umbel.Image(square("red")), "blue"])
    assert wording(read_question(json.loads(json.dumps(as_wire(question))))) == wording(question)

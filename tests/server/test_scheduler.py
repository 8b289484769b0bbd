"""The scheduler, round by round, so that nothing here depends on time."""

import random

import pytest

import umbel
from support.helpers import computed, random_request, request
from umbel.server.chunks import SLICE, WHOLE
from umbel.server.scheduler import MAX_ABANDONED, PATIENCE, ROUND, Scheduler

LONG = "a parcel came today " * 500
NOUL = {"q": umbel.Noul("Late?")}


class Desk:
    def __init__(self, folder, **options):
        self.model = umbel.load(folder, **options)
        self.scheduler = Scheduler()

    def submit(self, state, questions=NOUL):
        decider = self.model._runtime.decider
        prepared = decider.prepare(state, questions)
        done = self.scheduler.submit(decider.engine, prepared.jobs)
        done.answers = lambda: decider.finish(prepared, done.result())
        return done

    def round(self):
        return computed(self.model, self.scheduler.run_round)

    def drain(self, *orders):
        sizes = []
        while not all(order.done() for order in orders):
            sizes.append(self.round())
        return sizes


@pytest.mark.parametrize("cache_bytes", [0, 300_000, 1 << 30])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_any_mix_gives_the_bits_of_ask_in_bounded_rounds(folder_of, family, cache_bytes):
    desk, fresh = Desk(folder_of(family), cache_bytes=cache_bytes), umbel.load(folder_of(family), cache_bytes=0)
    draw, orders, sizes = random.Random(cache_bytes), {}, []
    for _ in range(25):
        body = random_request(draw)
        orders[desk.submit(**body)] = body
        sizes += [desk.round() for _ in range(draw.randrange(3))]
        if draw.random() < 0.2:
            draw.choice(list(orders)).cancel()
    assert max(sizes + desk.drain(*orders)) <= ROUND
    answered = [order for order in orders if not order.cancelled()]
    assert len(answered) > 15 and all(order.answers() == fresh.ask(**orders[order]) for order in answered)


def test_requests_that_arrive_together_are_one_forest(folder):
    desk, start = Desk(folder, cache_bytes=0), "a parcel came today " * 20
    one = sum(desk.drain(desk.submit(start + "0")))
    (together,) = desk.drain(*(desk.submit(start + str(number)) for number in range(4)))
    assert together <= 4 * one - 3 * len(desk.model.encode(start))


def test_a_state_in_flight_is_read_once_even_without_a_cache(folder):
    desk = Desk(folder, cache_bytes=0)
    first, early = desk.submit(LONG), desk.round() + desk.round()
    second = desk.submit(LONG, {"q": umbel.Noul("Early?")})
    assert early + sum(desk.drain(first, second)) < len(desk.model.encode(LONG)) + 200


@pytest.mark.parametrize(
    "long", [(LONG, NOUL), ("a", {"q": umbel.Noul(LONG)}), ("a", {str(i): umbel.Noul(f"{i} late?") for i in range(99)})]
)
def test_a_short_request_overtakes_a_long_one_and_runs_without_it(folder, long):
    desk = Desk(folder)
    slow = desk.submit(*long)
    desk.round()
    quick = desk.submit("late")
    assert desk.round() < 100 and quick.done() and not slow.done()
    assert max(desk.drain(slow)) <= WHOLE


def test_a_cached_state_counts_as_short(folder):
    desk = Desk(folder)
    desk.drain(desk.submit(LONG))
    other, again = desk.submit(LONG[2:3000]), desk.submit(LONG)
    assert len(desk.drain(again)) == 1 and not other.done()


def test_a_stream_of_short_requests_does_not_starve_a_long_one(folder):
    desk = Desk(folder, cache_bytes=0)
    slow, slices = desk.submit(LONG), len(desk.model.encode(LONG)) / SLICE + 1
    total = 0
    while not slow.done():
        desk.submit(f"{total} " + LONG[:600])
        total += desk.round()
        assert total < slices * (PATIENCE + 2 * ROUND)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_cancelled_request_stops_and_its_retry_goes_on(folder_of, family):
    desk, fresh = Desk(folder_of(family)), umbel.load(folder_of(family))
    whole = computed(fresh, lambda: fresh.ask(LONG, NOUL))
    first, paid = desk.submit(LONG), desk.round() + desk.round() + desk.round()
    first.cancel()
    del first
    assert desk.round() == 0 and not desk.scheduler._cursors
    retry = desk.submit(LONG)
    assert sum(desk.drain(retry)) == whole - paid and retry.answers() == fresh.ask(LONG, NOUL)


def test_a_request_that_breaks_the_pass_fails_alone(folder, model, monkeypatch):
    desk = Desk(folder)
    decoder, (poison,) = desk.model._runtime.decoder, model.encode("~")
    embed_ids = decoder.embed_ids
    monkeypatch.setattr(decoder, "embed_ids", lambda ids: 1 / 0 if poison in ids else embed_ids(ids))
    before, bad, after = desk.submit(**request()), desk.submit("~"), desk.submit("late")
    desk.drain(before, bad, after)
    assert isinstance(bad.exception(), ZeroDivisionError)
    assert (before.answers(), after.answers()) == (model.ask(**request()), model.ask("late", NOUL))


@pytest.mark.parametrize("evidence", [0, 2])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_retry_keeps_the_questions_that_were_answered(folder_of, family, evidence):
    questions = {str(number): umbel.Noul(f"{number} is the parcel late today?") for number in range(40)}
    desk, fresh = Desk(folder_of(family)), umbel.load(folder_of(family))
    asked = desk.model._runtime.decider.assign(questions, evidence)
    whole = computed(fresh, lambda: fresh.ask("it came. it is late.", questions, evidence=evidence))
    paid = 0
    for _ in range(2):  # each retry arrives before the scheduler has seen that the one before it is gone
        attempt = desk.submit("it came. it is late.", asked)
        paid += desk.round() + desk.round()
        attempt.cancel()
    other, retry = desk.submit("late", asked), desk.submit("it came. it is late.", asked)
    other.cancel()
    assert 2 * SLICE < paid < whole and sum(desk.drain(retry)) == whole - paid
    assert retry.answers() == fresh.ask("it came. it is late.", questions, evidence=evidence)


def test_only_the_same_request_goes_on_and_few_are_kept(folder, model):
    def questions(word):
        return {str(number): umbel.Noul(f"{number} is the parcel {word}?") for number in range(40)}

    desk = Desk(folder)
    for number in range(MAX_ABANDONED + 2):
        attempt = desk.submit(str(number), questions("late"))
        desk.round(), desk.round()
        attempt.cancel()
    other = desk.submit(str(number), questions("here"))
    desk.drain(other)
    assert other.answers() == model.ask(str(number), questions("here"))
    assert len(desk.scheduler._abandoned) == MAX_ABANDONED

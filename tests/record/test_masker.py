import base64
import html
import json
from urllib.parse import quote, quote_plus

from hypothesis import given
from hypothesis import strategies as st

from fumehood.record.masker import Masker, Masking, forms

SECRET = st.text('abAB01 @/+&"\\é<', min_size=6, max_size=20)
NOISE = st.text("abAB01 %=\n", max_size=12)
ENCODERS = [
    str,
    quote,
    quote_plus,
    html.escape,
    json.dumps,
    lambda s: s.encode().hex(),
    lambda s: quote(s, safe=""),
]


def masker(*secrets):
    made = Masker()
    for secret in secrets:
        made.add(secret)
    return made


def streamed(made, data, step, **options):
    masking = Masking(made, **options)
    return b"".join(masking.feed(data[at : at + step]) for at in range(0, len(data), step)) + masking.feed(
        b"", flush=True
    )


@given(SECRET, NOISE, NOISE, st.sampled_from(ENCODERS))
def test_no_encoded_form_is_left(secret, before, after, encode):
    masked = masker(secret).text(before + encode(secret) + after)
    assert "*****" in masked
    assert encode(secret) not in masked


@given(SECRET, NOISE, NOISE, st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]))
def test_base64_is_masked_at_any_alignment(secret, before, after, encode):
    data = encode((before + secret + after).encode())
    assert masker(secret).data(data, same_length=True).count(b"*") >= len(secret.encode()) * 4 // 3 - 2


@given(st.lists(SECRET, min_size=1, max_size=3), st.data(), st.integers(1, 9), st.booleans())
def test_where_a_stream_is_cut_makes_no_difference(secrets, data, step, same_length):
    made, known = masker(*secrets), sorted(set().union(*map(forms, secrets)))
    piece = st.sampled_from(known).flatmap(
        lambda form: st.sampled_from([form, form[:3], form[2:]])
    ) | NOISE.map(str.encode)
    whole = b"".join(data.draw(st.lists(piece, max_size=6)))
    masked = streamed(made, whole, step, same_length=same_length)
    assert masked == made.data(whole, same_length=same_length)
    assert not made.finds(masked)
    assert len(masked) == len(whole) or not same_length


@given(SECRET, st.integers(1, 5))
def test_what_is_held_back_says_nothing_of_the_secret(secret, length):
    def seen(guess):
        masking = Masking(masker(secret))
        return len(masking.feed(guess)), masking.is_holding, len(masking.feed(b"", flush=True))

    assert seen(secret.encode()[:length]) == seen(b"z" * length)


@given(SECRET, st.integers(1, 5))
def test_after_a_pause_the_rest_of_a_secret_is_still_masked(secret, cut):
    masking, raw = Masking(masker(secret)), secret.encode()
    assert masking.feed(raw[:cut], flush=True) + masking.feed(raw[cut:], flush=True) == raw[:cut] + b"*****"


def test_masks_do_not_nest_and_other_text_passes_at_once():
    made = masker("secret", "secret-long")
    assert made.text("a secret-long, a secret, secretsecret") == "a *****, a *****, *****"
    assert Masking(made).feed(b"data: hello\n\n") == b"data: hello\n\n"
    assert made.value({"ref": "e2", "list": ["my secret"]}) == {"ref": "e2", "list": ["my *****"]}

from mask_emails import MaskEmails, RestoreEmails

from tokenlane.testing import Harness


def test_the_model_never_sees_an_address():
    harness = Harness(input=[MaskEmails], output=[RestoreEmails])
    request, reply = "Write to ann@example.com.", "I wrote to person1@masked.invalid."
    result = harness.chat(request, reply)
    assert "ann@" not in result.prompt
    assert result.text == "I wrote to ann@example.com."
    harness.assert_cuts_do_not_matter(request, reply)

"""What a client says of a call that it gives up."""

import pytest

from moorage import Unavailable
from moorage.client.exchange import Attempts, NoAnswer, Request, Servers
from moorage.model.errors import Overloaded


@pytest.mark.parametrize("sent", [False, True])
def test_it_says_that_nothing_was_changed_only_if_no_try_can_have_arrived(sent):
    attempts = Attempts(Servers("http://127.0.0.1:1", "token", 5, 1, None), Request("PUT", "/v1/x"))
    attempts.pause_after(NoAnswer(ConnectionError(), connected=sent))
    with pytest.raises(Unavailable) as given_up:
        attempts.pause_after(Overloaded("nothing was changed", 5))
    assert ("nothing was changed" in str(given_up.value)) is not sent

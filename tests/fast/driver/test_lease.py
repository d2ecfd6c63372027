from tpunb.driver.ending.lease import Lease


def test_a_driver_that_nobody_reaches_ends_after_a_minute():
    lease = Lease(last_client=0)
    assert lease.expiry(59) is None
    assert lease.expiry(60) == "nobody connected in 60 s"


def test_waiting_for_a_slice_is_not_idle_and_outlasts_an_outage():
    lease = Lease(last_client=5000, asked=True, idle_limit_s=60)
    assert lease.expiry(5899) is None
    assert lease.expiry(5900) == "its holder was away for 15 min while reserving"


def test_a_slice_that_came_while_its_holder_was_away_waits_no_longer_for_it():
    lease = Lease(last_client=0, asked=True, held_since=800)
    assert (lease.expiry(899), bool(lease.expiry(900))) == (None, True)
    lease.note_client(850)
    assert lease.expiry(4000) is None


def test_a_held_slice_outlives_its_client_until_the_idle_limit():
    lease = Lease(last_client=0, asked=True, held_since=10, last_activity=100, idle_limit_s=600)
    assert (lease.idle_left_s(400), lease.expiry(699)) == (300, None)
    assert lease.expiry(700) == "it was idle for 10 min"
